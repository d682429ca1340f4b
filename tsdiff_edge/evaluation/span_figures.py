"""The report's figures of the whole span: traces, calendar profiles and the variogram."""

import calendar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rules.sample import mask_blanks
from tsdiff_edge.data.timing import get_local_times
from tsdiff_edge.evaluation.comparison import GENERATED, REAL
from tsdiff_edge.evaluation.plot_style import (
    COLOURS,
    STYLE,
    WIDE_WIDTH,
    RenderedFigure,
    create_panels,
    format_channel_label,
    get_line_style,
    render_figure,
)
from tsdiff_edge.evaluation.recording_checks import RecordingChecks
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.span import DAILY, SEASON, VARIOGRAM, WEEKLY, Curves
from tsdiff_edge.evaluation.verdicts.span import sort_span_errors

MAX_CHANNELS = 4
TRACE_POINTS = 400
# Feature → the axis label, and the labels of its ticks by position.
PROFILE_AXES = {
    DAILY: ("hour", {hour: str(hour) for hour in range(0, 24, 6)}),
    WEEKLY: ("weekday", {day: calendar.day_abbr[day] for day in range(0, 7, 2)}),
    SEASON: ("month", {month: calendar.month_abbr[month + 1] for month in range(0, 12, 3)}),
}


@matplotlib.rc_context(STYLE)
def draw_span_figures(checks: RecordingChecks, reference: Reference) -> list[RenderedFigure]:
    """Return the figures of the channels that differ most."""
    if checks.span is None or checks.generated is None:
        return []
    names, curves = reference.data.schema.channel_names, checks.span.curves
    ranking = dict.fromkeys([*(error.channel for error in sort_span_errors(checks.span.errors)), *names])
    channels = [names.index(name) for name in ranking][:MAX_CHANNELS]
    note = f" These {MAX_CHANNELS} tags differ most." if names[MAX_CHANNELS:] else ""
    figures = []
    if checks.kind not in ("lives", "batches"):
        caption = "The mean and the range in each period. Undated recordings follow one another."
        figures.append(
            render_figure(
                _draw_traces(checks.real, checks.generated, channels), "The whole span", caption + note
            )
        )
    if profiles := {feature: curves[feature] for feature in PROFILE_AXES if feature in curves}:
        figure = _draw_profiles(profiles, channels, reference)
        figures.append(render_figure(figure, "Calendar profiles", f"Means by local time.{note}"))
    if variogram := curves.get(VARIOGRAM):
        figure = _draw_variogram(variogram, channels, reference)
        caption = "The mean absolute change over each lag. A gap at long lags is slow variation."
        figures.append(render_figure(figure, "Variogram", caption + note))
    return figures


def _draw_traces(real: Recordings, generated: Recordings, channels: list[int]) -> Figure:
    figure = Figure((WIDE_WIDTH, 0.8 + 1.1 * max(2, len(channels))), layout="constrained")
    grid = figure.subplots(len(channels), 2, sharex="col", sharey="row", squeeze=False)
    for axes, column, data in zip(grid.T, (REAL, GENERATED), (real, generated), strict=True):
        positions, rows = _select_trace_rows(data, len(real.values) if column == GENERATED else None)
        numbers = positions.astype(np.float64)
        bins = ((numbers - numbers[0]) * TRACE_POINTS / (np.ptp(numbers) + 1)).astype(np.intp)
        firsts = np.flatnonzero(np.diff(bins, prepend=-1))
        # A gap in the dates ends the line.
        gaps = np.flatnonzero(np.diff(bins[firsts]) > 2 * np.median(np.diff(bins[firsts], prepend=-1))) + 1
        x = np.insert(positions[firsts], gaps, positions[firsts][gaps])
        values = mask_blanks(data.values[rows], data.schema)[:, channels].astype(np.float64)
        counts = np.add.reduceat(np.isfinite(values), firsts, dtype=np.float64)
        means = np.add.reduceat(np.nan_to_num(values), firsts) / np.where(counts, counts, np.nan)
        curves = np.insert(
            [np.fmin.reduceat(values, firsts), means, np.fmax.reduceat(values, firsts)], gaps, np.nan, axis=1
        )
        for panel, channel, (low, mean, high) in zip(axes, channels, curves.transpose(2, 0, 1), strict=True):
            panel.fill_between(x, low, high, color=COLOURS[column], alpha=0.25, linewidth=0)
            panel.plot(x, mean, color=COLOURS[column], linewidth=0.7)
            panel.set_title(format_channel_label(real.schema.channels[channel], False), loc="left")
        axes[0].set_title(column.capitalize(), loc="right", color=COLOURS[column], weight="bold")
        _label_trace_axis(axes[-1], is_dated=positions.dtype.kind == "M")
    return figure


def _select_trace_rows(data: Recordings, min_rows: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return ascending dates or row numbers, and their rows: whole recordings, until there are `min_rows`."""
    stop = data.bounds[np.searchsorted(data.bounds, min_rows or len(data.values)).clip(1, len(data))]
    rows = np.arange(0, stop, 1 + stop // 2**20)
    times = get_local_times(data, rows)
    if np.isnan(times).any():
        return rows, rows
    # Recordings of the same period would be averaged, so only those that continue the first are drawn.
    is_later = times >= np.maximum.accumulate(times)
    return (1000 * times[is_later]).astype("datetime64[ms]"), rows[is_later]


def _label_trace_axis(panel: Axes, is_dated: bool) -> None:
    if is_dated:
        locator = AutoDateLocator(minticks=2, maxticks=5)
        panel.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))
    else:
        panel.locator_params(axis="x", nbins=4)
        panel.set_xlabel("row")


def _draw_profiles(profiles: dict[str, Curves], channels: list[int], reference: Reference) -> Figure:
    schema = reference.data.schema
    figure = Figure((WIDE_WIDTH, 0.9 + 1.1 * max(2, len(channels))), layout="constrained")
    grid = figure.subplots(len(channels), len(profiles), sharex="col", sharey="row", squeeze=False)
    for axes, (feature, curves) in zip(grid.T, profiles.items(), strict=True):
        for column, means in ((REAL, curves.real), (GENERATED, curves.generated)):
            for panel, values in zip(axes, reference.to_display_units(means).T[channels], strict=True):
                panel.plot(curves.positions, values, **get_line_style(column))
        label, ticks = PROFILE_AXES[feature]
        axes[-1].set(xlabel=label, xticks=list(ticks), xticklabels=list(ticks.values()))
    for panel, channel in zip(grid[:, 0], channels, strict=True):
        panel.set_title(format_channel_label(schema.channels[channel], bool(schema.regimes)), loc="left")
    return figure


def _draw_variogram(curves: Curves, channels: list[int], reference: Reference) -> Figure:
    schema, (figure, axes) = reference.data.schema, create_panels(len(channels))
    for panel, channel in zip(axes, channels, strict=True):
        for column, means in ((REAL, curves.real), (GENERATED, curves.generated)):
            panel.plot(means[:, channel] * reference.display_scale[channel], **get_line_style(column))
        ticks = range(0, len(curves.positions), 1 + len(curves.positions) // 5)
        panel.set_xticks(ticks, [f"{curves.positions[tick]:,}" for tick in ticks])
        panel.set_title(format_channel_label(schema.channels[channel], bool(schema.regimes)))
        panel.set_ylim(bottom=0)
    figure.supxlabel("lag (rows)", fontsize=9)
    return figure
