"""Plots of generated results and assessments. matplotlib is optional, so this module is imported on use."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tsdiff_runtime.assessment.verdicts import SCORE, TIME, MachineVerdict
from tsdiff_runtime.dates import get_timezone
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.results import ResultArrays

MAX_DEFAULT_PANELS = 16
MAX_SINGLE_COLUMN_PANELS = 8
PANEL_INCHES = 1.15
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # the Okabe-Ito palette
STYLE: dict[Any, Any] = {"text.parse_math": False, "axes.formatter.useoffset": False, "font.size": 9}
MAX_ASSESSED_MACHINES, MAX_LABELLED_EPISODES = 4, 8
SCORE_TICKS = (0, 0.9, 0.99, 0.999, 0.9999)  # higher scores are drawn at the last
SECONDS_PER_AXIS_UNIT = {"days": 86_400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3}


def plot_results(
    results: ResultArrays,
    labels: Mapping[str, np.ndarray],
    classes: Mapping[str, Sequence[str]],
    row_dates: np.ndarray | None,
    count: int,
    names: Sequence[str] | None,
) -> Figure:
    """Return a figure of the first `count` results, with a panel for every name in `names`.

    By default these are the channels and the per-row conditions. `labels`, `classes` and `row_dates` are the
    properties `labels`, `classes` and `times` of `Windows`.
    """
    if count < 1:
        raise TsdiffError(f"The count of plot is {count}, expected at least 1.")
    schema, timezone = results.origin.schema, results.origin.timezone
    series = {name: results.values[:count, :, index] for index, name in enumerate(schema.channel_names)}
    series |= {name: label[:count] for name, label in labels.items() if label.ndim == 2}
    title = "Generated" + f": {count:,} of {len(results):,} results" * (count < len(results))
    if names is None:
        names = list(series)[:MAX_DEFAULT_PANELS]
        title += f"; {len(names)} of {len(series)} shown" * (len(names) < len(series))
    names = [names] if isinstance(names, str) else names
    if not names or not set(names) <= series.keys():
        raise TsdiffError(f"plot cannot show {list(names)}. Choose from: {', '.join(series)}.")

    column_count = 1 if len(names) <= MAX_SINGLE_COLUMN_PANELS else 2
    row_count = math.ceil(len(names) / column_count)
    units = {channel.name: channel.unit for channel in schema.channels}
    times, time_label = _build_time_axis(results, row_dates)
    with plt.rc_context(STYLE):
        size = 6 + 3 * column_count, 1.4 + row_count * PANEL_INCHES
        figure = plt.figure(figsize=size, layout="constrained")
        for index, name in enumerate(names):
            axes = figure.add_subplot(
                row_count, column_count, index + 1, sharex=figure.axes[0] if index else None
            )
            _draw_panel(axes, times, series[name], results.lengths, classes.get(name, ()))
            axes.set_ylabel(_format_label(name, units.get(name, "")), rotation=0, ha="right", va="center")
            is_bottom_panel = index >= len(names) - column_count
            axes.tick_params(labelbottom=is_bottom_panel)
            axes.set_xlabel(time_label * is_bottom_panel)
        figure.align_ylabels()
        if row_dates is not None:
            _set_date_ticks(figure.axes[0], timezone)
        figure.suptitle(title)
    return figure


def plot_assessment(
    columns: Mapping[str, np.ndarray], verdicts: Sequence[MachineVerdict], timezone: str
) -> Figure:
    """Return a figure with a column of panels for each of the machines that most need attention.

    The arguments are the attributes of `Assessment`.
    """

    def get_priority(index: int) -> tuple[bool, bool, float]:
        verdict = verdicts[index]
        return verdict.status != "drifted", not verdict.episodes, verdict.life["rul"] if verdict.life else 0

    bounds = np.cumsum([0, *(verdict.window_count for verdict in verdicts)])
    shown = sorted(range(len(verdicts)), key=get_priority)[:MAX_ASSESSED_MACHINES]
    life_labels = {"hi": "hi", "rul": "life left (rows)"} if verdicts[0].life else {}
    times, width = columns[TIME], max(4, 9 / len(shown))
    with plt.rc_context(STYLE):
        size = width * len(shown), 3.2 + 1.6 * len(life_labels)
        figure, grid = plt.subplots(
            1 + len(life_labels), len(shown), sharex="col", squeeze=False, figsize=size, layout="constrained"
        )
        for index, (score_axes, *life_axes) in zip(shown, grid.T, strict=True):
            verdict, windows = verdicts[index], slice(bounds[index], bounds[index + 1])
            _draw_scores(score_axes, times, columns[SCORE], windows, verdict)
            score_axes.set_title(textwrap.fill(str(verdict), int(11 * width)), loc="left", fontsize=9)
            for axes, (name, label) in zip(life_axes, life_labels.items(), strict=True):
                low, high = (columns[f"{name}_{side}"][windows] for side in ("low", "high"))
                axes.fill_between(times[windows], low, high, color=COLOURS[0], alpha=0.25, linewidth=0)
                axes.plot(times[windows], columns[name][windows], ".-", color=COLOURS[0], markersize=3)
                axes.set(ylabel=f"{label},\n90% interval", ylim=(0, 1.05 if name == "hi" else None))
            (score_axes, *life_axes)[-1].set_xlabel(verdict.time_label or timezone)
            if times.dtype.kind == "M":
                _set_date_ticks(score_axes, timezone)
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        if len(shown) < len(verdicts):
            figure.suptitle(f"The {len(shown)} of {len(verdicts):,} machines that most need attention")
    return figure


def _draw_scores(
    axes: Axes, times: np.ndarray, scores: np.ndarray, windows: slice, verdict: MachineVerdict
) -> None:
    """Draw one machine's `windows` on an axis that is logarithmic in 1 − score, and shade its episodes."""
    ticks = -np.log1p(-np.array(SCORE_TICKS))
    heights = -np.log1p(-np.minimum(scores[windows], SCORE_TICKS[-1]))
    axes.plot(times[windows], heights, ".-", color=COLOURS[0], linewidth=0.6, markersize=3)
    axes.axhline(ticks[2], color="grey", linewidth=0.6, linestyle="--")
    axes.set(ylabel="anomaly score", ylim=(0, 1.15 * ticks[-1]))
    axes.set_yticks(ticks, list(map(str, SCORE_TICKS)))
    for count, episode in enumerate(reversed(verdict.episodes)):
        # A window's time is that of its last row, so the episode begins at the time of the window before.
        start, stop = times[max(episode.windows.start - 1, windows.start)], times[episode.windows.stop - 1]
        axes.axvspan(start, stop, color=COLOURS[1], alpha=0.15)
        if count < MAX_LABELLED_EPISODES:
            axes.text(start, 1.05 * ticks[-1], episode.channel, color=COLOURS[1], clip_on=True)


def _draw_panel(
    axes: Axes, times: np.ndarray, values: np.ndarray, lengths: np.ndarray | None, classes: Sequence[str]
) -> None:
    axes.set_prop_cycle(color=COLOURS)
    axes.spines[["top", "right"]].set_visible(False)
    for index, result in enumerate(values):
        rows = slice(None if lengths is None else lengths[index])
        style = "steps-post" if classes else "default"
        axes.plot(times[index, rows], result[rows], linewidth=0.9, drawstyle=style)
    if classes:
        axes.set_yticks(range(len(classes)), classes)


def _build_time_axis(results: ResultArrays, row_dates: np.ndarray | None) -> tuple[np.ndarray, str]:
    """Return the (result, row) x coordinates and the axis label."""
    if row_dates is not None:
        return row_dates, f"date ({results.origin.timezone})" if results.origin.timezone else "date"
    times, label = results.compute_indices()[1].astype(np.float64), "row"
    if sample_rate := results.origin.schema.sample_rate:
        seconds = times / sample_rate
        unit = next((name for name, size in SECONDS_PER_AXIS_UNIT.items() if seconds.max() >= 3 * size), "ms")
        times, label = seconds / SECONDS_PER_AXIS_UNIT[unit], f"time ({unit})"
    return np.broadcast_to(times, results.values.shape[:2]), label


def _set_date_ticks(axes: Axes, timezone: str) -> None:
    locator = matplotlib.dates.AutoDateLocator(get_timezone(timezone))
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator, get_timezone(timezone)))


def _format_label(name: str, unit: str) -> str:
    return textwrap.fill(name, 24, max_lines=2) + (f"\n({unit})" if unit else "")
