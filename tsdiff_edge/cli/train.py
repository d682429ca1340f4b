"""The `train` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tsdiff_edge.cli.common import (
    DEFAULT_RUN,
    DeviceOption,
    ForceOption,
    JsonOption,
    SetOption,
    build_option,
    parse_settings,
    print_json,
)
from tsdiff_edge.cli.data_options import with_data_options
from tsdiff_edge.extras import require_train_extra


@with_data_options
def train(
    data: Annotated[
        list[Path] | None, typer.Argument(help="Files or directories; none means the simulator.")
    ] = None,
    out: Annotated[Path, build_option("Run", "The run directory.")] = DEFAULT_RUN,
    config: Annotated[
        str | None, build_option("Training", "A preset or a YAML file.", metavar="NAME|FILE")
    ] = None,
    overrides: SetOption = None,
    window: Annotated[
        int | None, build_option("Training", "Rows in a window, from 8; 48 if they fit.")
    ] = None,
    minutes: Annotated[
        float | None, build_option("Training", "Train for this long, instead of a number of updates.")
    ] = None,
    seed: Annotated[
        int | None, build_option("Training", "For the split, the weights and the batches.")
    ] = None,
    start_from: Annotated[
        Path | None, build_option("Run", "Fine-tune this run or bundle on DATA.", "--from", metavar="MODEL")
    ] = None,
    resume: Annotated[bool, build_option("Run", "Continue from the run's checkpoint.", "--resume")] = False,
    device: DeviceOption = "auto",
    force: ForceOption = False,
    as_json: JsonOption = False,
    **data_options: Any,
) -> None:
    """Train a diffusion model on sensor data."""
    with require_train_extra("train"):
        from tsdiff_edge import api
        from tsdiff_edge.training import process_group
    api.train(
        data or None,
        out,
        config=config,
        settings=parse_settings(overrides),
        window=window,
        minutes=minutes,
        seed=seed,
        start_from=start_from,
        resume=resume,
        device=device,
        force=force,
        **data_options,
    )
    if as_json and process_group.is_leader():
        from tsdiff_edge.cli.descriptions import describe_paths

        print_json(describe_paths([out]))
