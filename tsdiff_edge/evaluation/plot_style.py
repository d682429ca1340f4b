"""The style of the report's figures: legible on a phone, in colours that suit colour blindness."""

import io
import math
import textwrap
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tsdiff_edge.evaluation.comparison import GAUSSIAN, GENERATED, REAL
from tsdiff_runtime.bundle.metadata import Channel

COLOURS = {REAL: "#0072b2", GENERATED: "#d55e00", GAUSSIAN: "#8a8a8a"}
COLUMN_LABELS = {REAL: "real", GENERATED: "generated", GAUSSIAN: "Gaussian"}
DEFAULT_WIDTH, WIDE_WIDTH = 5.0, 6.0  # inches
DPI = 170
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "text.parse_math": False,  # a channel's name may hold dollar signs
}


@dataclass(frozen=True)
class RenderedFigure:
    title: str
    caption: str
    png: bytes
    is_wide: bool


def create_panels(count: int, height: float = 1.6) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` panels in two columns, each row `height` inches high."""
    rows, columns = math.ceil(count / 2), min(count, 2)
    figure = Figure((DEFAULT_WIDTH, max(2.8, rows * height + 0.6)), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def format_channel_label(channel: Channel, standardised: bool, with_unit: bool = True) -> str:
    unit = "σ in regime" if standardised else channel.unit
    return textwrap.fill(f"{channel.name} ({unit})" if unit and with_unit else channel.name, 26, max_lines=2)


def get_line_style(column: str, real_label: str = COLUMN_LABELS[REAL]) -> dict[str, Any]:
    dashes = {REAL: "-", GENERATED: "--", GAUSSIAN: ":"}
    return {
        "color": COLOURS[column],
        "label": (COLUMN_LABELS | {REAL: real_label})[column],
        "linestyle": dashes[column],
    }


def render_figure(figure: Figure, title: str, caption: str) -> RenderedFigure:
    """Return `figure` as a PNG, with the first panel's legend above all panels."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside upper center", ncols=len(handles), markerscale=1.5)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI)
    return RenderedFigure(title, caption, buffer.getvalue(), figure.get_figwidth() > DEFAULT_WIDTH)
