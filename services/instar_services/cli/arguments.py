"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

MAX_GPUS = 256  # on a node

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="The run's config.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="For example train.lr=1e-5.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")]
GpuMemory = Annotated[
    float | None,
    typer.Option(min=1, metavar="GIB", help="For another place: assume so much on each GPU. By default 80."),
]
