"""The `persist3` command."""

import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from detector.sample import FitError
from persist3.cli import (
    bundles,
    calibrate,
    corpus,
    demo,
    doctor,
    enrol,
    evaluate,
    harden,
    keys,
    replay,
    review,
    serve,
    streams,
    switch,
    token,
    train_exchange,
    train_reply,
)
from service.errors import SetupError, UnavailableError

app = typer.Typer(
    help="A guardrail proxy that watches each caller's prompts through the model's hidden states.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which hold prompts and keys
)
app.command()(serve.serve)
app.command()(demo.demo)
app.command()(calibrate.calibrate)
app.command()(enrol.enrol)
app.command()(replay.replay)
app.command()(evaluate.evaluate)
app.command()(doctor.doctor)
app.add_typer(corpus.app, name="corpus")
app.command()(train_exchange.train_exchange)
app.command()(train_reply.train_reply)
app.command()(harden.harden)
app.add_typer(streams.app, name="streams")
app.add_typer(keys.app, name="keys")
app.add_typer(review.app, name="review")
app.add_typer(bundles.app, name="bundles")
app.add_typer(switch.app, name="switch")
app.command()(token.token)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"persist3 {version('persist3')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if os.getpid() == 1:  # a container's first process never gets a signal that it does not handle
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    try:
        app(prog_name="persist3")
    except (SetupError, FitError, UnavailableError) as error:
        print(f"persist3: {error}", file=sys.stderr)
        sys.exit(2)
