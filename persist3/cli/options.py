"""Flags that several commands share. None means that the flag was not given."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[
    Path | None,
    typer.Option(envvar="PERSIST3_CONFIG", metavar="FILE.toml", help="A settings file."),
]
DataDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where state is kept when there is no Redis.")
]
Redis = Annotated[str | None, typer.Option(metavar="URL", help="Keep state in this Redis.")]
Upstream = Annotated[
    str | None, typer.Option(metavar="URL", help="The model server, with or without /v1.")
]
Bundles = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="One for each model. By default, the one that ships."),
]
AdminPort = Annotated[int | None, typer.Option(help="The operator's port, 8081 by default.")]
PromptSets = Annotated[list[Path], typer.Argument(help="Labelled prompt sets: files or folders.")]
Backend = Annotated[
    str | None, typer.Option(metavar="NAME", help="local (the default), vllm or pooling.")
]
Model = Annotated[
    str | None, typer.Option(help="By default the embedded model, or the only one served.")
]
MaxRows = Annotated[int, typer.Option(min=1, help="Of each source.")]
