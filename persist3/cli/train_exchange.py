"""`persist3 train-exchange`."""

from pathlib import Path
from typing import Annotated

import typer

from service.errors import SetupError


def train_exchange(
    paths: Annotated[
        list[Path], typer.Argument(help="Prompt sets whose rows also have a `reply`.")
    ],
    out: Annotated[Path, typer.Option(help="The file to write, for `guards.exchange.head`.")],
    rate: Annotated[
        float, typer.Option(min=1e-6, max=0.5, help="The share of honest replies it may block.")
    ] = 0.01,
    encoder: Annotated[
        str | None, typer.Option(help="A sentence encoder: a Hugging Face name, or a folder.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where the encoder runs, such as cuda.")] = "cpu",
) -> None:
    """Train the classifier that reads each reply with its request."""
    import asyncio

    from guards.replies.encoder import DEFAULT_ENCODER, Encoder
    from guards.text.pretrained import LoadError
    from persist3.data.prompt_files import refuse_to_overwrite
    from persist3.exchanges import read_exchanges, summary, train_on
    from service.files import write_atomically

    refuse_to_overwrite(out)
    rows = read_exchanges(paths)
    name = encoder or DEFAULT_ENCODER
    try:
        loaded = Encoder(str(Path(name).resolve()) if Path(name).is_dir() else name, device)
    except LoadError as error:
        raise SetupError(str(error)) from error
    trained = asyncio.run(train_on(rows, loaded, rate))
    try:
        write_atomically(out, trained.head.to_bytes())
    except OSError as error:
        raise SetupError(f"Cannot write {out}: {error.strerror}.") from error
    typer.echo(summary(rows, trained.flagged))
    typer.echo(f"Wrote {out}. Set `head` under [guards.exchange] to switch it on.")
