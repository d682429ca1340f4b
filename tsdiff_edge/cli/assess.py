"""The `assess` command."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tsdiff_edge.cli.common import (
    DEFAULT_BUNDLE,
    FAILED_VERDICT_STATUS,
    ForceOption,
    JsonOption,
    build_option,
    check_stdout_conflict,
    print_json,
)
from tsdiff_edge.cli.request_options import ModelOption, open_model
from tsdiff_edge.formatting import format_count
from tsdiff_runtime.errors import TsdiffError, require_extra
from tsdiff_runtime.progress import log, track_phase

if TYPE_CHECKING:
    from tsdiff_runtime.assessment.result import Assessment

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def assess(
    files: Annotated[
        list[Path], typer.Argument(help="Real rows, as --fill reads them. Several files go in order of time.")
    ],
    model: ModelOption = DEFAULT_BUNDLE,
    out: Annotated[
        Path, build_option("Output", "A .csv file with a row for each window, or - for stdout.")
    ] = Path("assessment.csv"),
    plot: Annotated[
        Path | None, build_option("Output", "Also draw a .png, .svg or .pdf file; needs the plot extra.")
    ] = None,
    strict: Annotated[
        bool,
        build_option(
            "Output", f"Exit with status {FAILED_VERDICT_STATUS} if a channel has drifted.", "--strict"
        ),
    ] = False,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Check real readings against the model: anomaly scores, drifted channels, health and life left."""
    # On use, so that --help needs no NumPy.
    from tsdiff_runtime.assessment.result import check_table_destination
    from tsdiff_runtime.files import atomic_output

    check_table_destination(out, force)
    check_stdout_conflict(out, as_json)
    if out.exists() and any(file.exists() and out.samefile(file) for file in files):
        raise TsdiffError(f"--out is {out}, which is also a file to assess. Choose another --out.")
    if plot:
        _prepare_plot(plot, force)
    assess_files, model_sha256 = _open_assessor(model)
    with track_phase("Assessing"):
        assessment = assess_files(files)
    assessment.write(out, force)
    if plot:
        with atomic_output(plot, force) as temporary_path:
            assessment.plot().savefig(temporary_path, format=plot.suffix[1:].lower())
    log.info(
        f"Wrote {out}{f' and {plot}' * bool(plot)}: {format_count(len(assessment), 'window')} of "
        f"{format_count(len(assessment.verdicts), 'machine')}."
    )
    if as_json:
        print_json({"out": out, "model_sha256": model_sha256, **assessment.to_dict()})
    (log.info if as_json or str(out) == "-" else print)(assessment)
    if strict and any(verdict.status == "drifted" for verdict in assessment.verdicts):
        raise typer.Exit(FAILED_VERDICT_STATUS)


def _open_assessor(path: Path) -> "tuple[Callable[[list[Path]], Assessment], str]":
    """Return a function that assesses files, and the model's hash. A bundle's networks are not loaded."""
    from tsdiff_runtime.assessment.assessor import assess_data
    from tsdiff_runtime.assessment.model import read_assessment_model
    from tsdiff_runtime.engines.bundles import load_bundle

    if path.is_dir():
        generator = open_model(path, "cpu")
        return generator.assess, generator.model_sha256
    bundle = load_bundle(path)
    return partial(
        assess_data, metadata=bundle.manifest.card, model=read_assessment_model(bundle)
    ), bundle.sha256


def _prepare_plot(path: Path, force: bool) -> None:
    """Raise TsdiffError if the plot could not be written, and select matplotlib's headless back end."""
    from tsdiff_runtime.files import check_output

    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise TsdiffError(f"--plot is {path}, expected a file that ends in {', '.join(PLOT_SUFFIXES)}.")
    check_output(path, force)
    with require_extra("plot", "--plot"):
        import matplotlib
    matplotlib.use("agg")
