"""`persist3 train-reply`: give a bundle its reply head, without calibrating it again."""

from pathlib import Path
from typing import Annotated

import typer

from persist3.cli import options


def train_reply(
    paths: Annotated[
        list[Path], typer.Argument(help="Prompt sets, in which some rows have a `reply`.")
    ],
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="Where to write the new bundle.")],
    bundle: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Start from this, not the start-up bundle.")
    ] = None,
    upstream: options.Upstream = None,
    max_rows: options.MaxRows = 1000,
    config: options.Config = None,
) -> None:
    """Fit and measure the head that halts harmful replies. The other heads stay as they are."""
    from persist3.data.prompt_files import refuse_to_overwrite
    from persist3.data.prompt_sets import read_lists
    from persist3.fitting.calibrate import require_writable, save
    from persist3.fitting.calibration_summary import print_replies, results
    from persist3.fitting.reply import with_reply_head
    from service.models.bundle import SHIPPED, Bundle
    from service.settings import load_settings

    settings = load_settings(config, upstream=upstream)
    refuse_to_overwrite(out)
    require_writable(out)
    base = Bundle.load(bundle or [*settings.bundle, SHIPPED][0])
    rows, sealed = read_lists(paths)
    new = with_reply_head(settings, base, rows + sealed, max_rows)
    print_replies(new)
    save(new, out)
    results.print(f"Wrote the bundle {new.id} for {new.manifest.model} to {out}.")
