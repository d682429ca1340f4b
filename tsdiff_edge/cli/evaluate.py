"""The `evaluate` command."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer

from tsdiff_edge.cli.common import FAILED_VERDICT_STATUS, ForceOption, JsonOption, build_option, print_json
from tsdiff_edge.extras import require_train_extra
from tsdiff_runtime.progress import log


def evaluate(
    file: Annotated[Path, typer.Argument(help="A bundle, a generated file, or a .npy or .npz array.")],
    real: Annotated[
        list[str] | None,
        build_option("Data", "The generator's training data, or 'simulator'; repeatable.", metavar="DATA"),
    ] = None,
    test: Annotated[
        list[str] | None, build_option("Data", "Real data that it never saw; repeatable.", metavar="DATA")
    ] = None,
    model: Annotated[
        Path | None, build_option("Data", "For a generated file: the bundle that generated it.")
    ] = None,
    alarm: Annotated[
        list[str] | None,
        build_option(
            "Alarms", 'Count the episodes of "temp > 80 and flow < 2"; repeatable.', metavar="CONDITION"
        ),
    ] = None,
    alarm_delay: Annotated[
        int | None,
        build_option(
            "Alarms", "Rows for which it must hold; by default 1, or 3 without --alarm.", metavar="ROWS"
        ),
    ] = None,
    out: Annotated[Path, build_option("Report", "The report directory.")] = Path("report"),
    full: Annotated[
        bool, build_option("Report", "5 repeats of 40 epochs, with intervals.", "--full")
    ] = False,
    strict: Annotated[
        bool,
        build_option("Report", f"Exit with status {FAILED_VERDICT_STATUS} if a verdict is fail.", "--strict"),
    ] = False,
    seed: Annotated[int, build_option("Report", "Equal seeds give equal reports.")] = 0,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare generated data with real data, and write a report."""
    with require_train_extra("evaluate"):
        from tsdiff_edge.evaluation import api, report

    metrics = api.evaluate(
        file,
        real or None,
        test or None,
        out,
        full,
        seed,
        force,
        model=model,
        alarms=alarm or (),
        alarm_delay=alarm_delay,
    )
    for topic, level in metrics["verdict"].items():
        heading = f"{topic:<13}{level:<9}"
        indent = " " * len(heading)
        log.info(
            textwrap.fill(metrics["advice"][topic], 100, initial_indent=heading, subsequent_indent=indent)
        )
    for entry in metrics["alarms"] if alarm else ():
        counts = (
            f"{side['episode_count']:,} in {side['row_count']:,} {name} rows"
            for name in ("real", "generated")
            if (side := entry[name])
        )
        log.info(f"Episodes of {entry['alarm']}: {', and '.join(counts)}.")
    for note in metrics["notes"]:
        log.info(note)
    log.info(
        f"Wrote {out / report.PAGE_FILE}, with {report.METRICS_FILE} and {report.FIGURE_FILE} beside it."
    )
    if as_json:
        print_json(metrics)
    if strict and "fail" in metrics["verdict"].values():
        raise typer.Exit(FAILED_VERDICT_STATUS)
