"""The report directory: metrics.json, report.html with its figures embedded, and windows.png."""

import base64
import json
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tsdiff_edge.evaluation.comparison import COLUMNS, GENERATED, Comparison
from tsdiff_edge.evaluation.figures import draw_figures
from tsdiff_edge.evaluation.measures import Measurements
from tsdiff_edge.evaluation.plot_style import RenderedFigure
from tsdiff_edge.evaluation.scatter_figure import draw_channel_pairs
from tsdiff_edge.evaluation.tags import build_tag_pictures
from tsdiff_edge.evaluation.verdicts.levels import format_percentage
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.files import atomic_output_directory, check_output, check_writable
from tsdiff_runtime.rules import Rule

METRICS_FILE, PAGE_FILE, FIGURE_FILE = REPORT_FILES = ("metrics.json", "report.html", "windows.png")


def check_report_directory(directory: Path, force: bool) -> None:
    if directory.exists() and not directory.is_dir():
        raise TsdiffError(f"{directory} is a file. Give --out a directory for the report.")
    check_writable(directory / PAGE_FILE)
    for name in REPORT_FILES:
        check_output(directory / name, force)


def write_report(
    directory: Path,
    metrics: dict[str, Any],
    comparison: Comparison,
    measurements: Measurements,
    rules: list[Rule],
    series_figures: list[RenderedFigure],
    force: bool,
) -> None:
    """Write the report. A new `directory` appears atomically; otherwise only REPORT_FILES change."""
    first, *others = draw_figures(comparison, measurements)
    figures = [first, *series_figures, *draw_channel_pairs(comparison, rules), *others]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tsdiff_edge.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["number"] = _format_number
    environment.filters["percentage"] = format_percentage
    environment.filters["significant"] = _format_significant
    environment.filters["points"] = _format_points
    pair, names = comparison.pairs.get(GENERATED), metrics["channels"]
    pictures = dict(zip(names, build_tag_pictures(pair), strict=True)) if pair else {}
    page = environment.get_template("report.html.jinja").render(
        metrics, columns=COLUMNS, figures=figures, pictures=pictures
    )
    with atomic_output_directory(directory, REPORT_FILES) as staging:
        (staging / METRICS_FILE).write_text(json.dumps(metrics, indent=2, allow_nan=False) + "\n")
        (staging / PAGE_FILE).write_text(page, encoding="utf-8")
        (staging / FIGURE_FILE).write_bytes(figures[0].png)
        check_report_directory(directory, force)


def _format_number(value: float, reference: float | None = None) -> str:
    """Return `value` with about three significant digits, or with the decimals of `reference`."""
    size = abs(value if reference is None else reference)
    return f"{value:.{3 if size < 2 else 2 if size < 10 else 1 if size < 1000 else 0}f}"


def _format_significant(value: float, digit_count: int = 3) -> str:
    """Return `value` with `digit_count` significant digits, or all of its integer digits below a million."""
    return (
        f"{value:,.0f}"
        if 10 ** (digit_count - 1) <= abs(value) < 1e6
        else f"{value:.{digit_count}g}".replace("e+0", "e")
    )


def _format_points(points: np.ndarray) -> str:
    """Return the `points` attribute of an SVG polyline, for (point, 2) coordinates scaled from 1 to 100."""
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in (100 * points).tolist())
