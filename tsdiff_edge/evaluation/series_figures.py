"""The report's figures of whole lives and of a continuous recording."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import uniform_filter1d

from tsdiff_edge.evaluation.comparison import GENERATED, REAL
from tsdiff_edge.evaluation.plot_style import (
    COLOURS,
    COLUMN_LABELS,
    STYLE,
    WIDE_WIDTH,
    RenderedFigure,
    create_panels,
    format_channel_label,
    get_line_style,
    render_figure,
)
from tsdiff_edge.evaluation.reference import Reference

MAX_CHANNELS, MAX_LIVES, MAX_JOINS = 4, 15, 6
POINTS_PER_LIFE = 60  # each is a moving average


@matplotlib.rc_context(STYLE)
def draw_lives(
    real: list[np.ndarray], generated: list[np.ndarray], reference: Reference
) -> list[RenderedFigure]:
    """Return figures of trajectories and survival curves. Each life is (row, channel) standardised values."""
    fleets, schema = {REAL: real, GENERATED: generated}, reference.data.schema
    variances = np.mean([_smooth_life(life).var(axis=0) for life in real or generated], axis=0)
    channels = np.sort(np.argsort(-variances)[:MAX_CHANNELS])
    figure = Figure((WIDE_WIDTH, 0.8 + 1.2 * max(2, len(channels))), layout="constrained")
    grid = figure.subplots(len(channels), 2, sharex=True, sharey="row", squeeze=False)
    for axes, (column, lives) in zip(grid.T, fleets.items(), strict=True):
        for life in lives[:MAX_LIVES]:
            step = max(1, len(life) // (10 * POINTS_PER_LIFE))
            display_values = reference.to_display_units(_smooth_life(life))[::step]
            for panel, channel in zip(axes, channels, strict=True):
                panel.plot(
                    np.arange(0, len(life), step),
                    display_values[:, channel],
                    color=COLOURS[column],
                    linewidth=0.7,
                    alpha=0.7,
                )
        for panel, channel in zip(axes, channels, strict=True):
            panel.set_title(format_channel_label(schema.channels[channel], bool(schema.regimes)), loc="left")
        axes[0].set_title(
            COLUMN_LABELS[column].capitalize(), loc="right", color=COLOURS[column], weight="bold"
        )
        axes[-1].set_xlabel("age in rows")
    caption = f"The first {MAX_LIVES} units of each fleet, smoothed, in the channels that change most."
    figures = [render_figure(figure, "Real beside generated lives", caption)]

    figure, (panel,) = create_panels(1)
    for column, lives in fleets.items():
        lifetimes = np.sort([0, *map(len, lives)])
        panel.step(lifetimes, np.linspace(1, 0, len(lifetimes)), where="post", **get_line_style(column))
    panel.set(xlabel="age in rows", ylabel="fraction still running")
    return [*figures, render_figure(figure, "Lifetimes", "The curves should coincide.")]


@matplotlib.rc_context(STYLE)
def draw_recording(values: np.ndarray, joins: np.ndarray, reference: Reference) -> RenderedFigure:
    """Return a figure of the first (row, channel) physical `values`, with their `joins` marked."""
    rows = joins[MAX_JOINS] if len(joins) > MAX_JOINS else len(values)
    # A join would show most in the channels that move least from row to row.
    steps = np.diff(values[:rows], axis=0, prepend=values[:1]).std(axis=0)
    channels = np.sort(
        np.argsort(-values[:rows].std(axis=0) / np.where(steps > 0, steps, np.inf))[:MAX_CHANNELS]
    )
    figure = Figure((WIDE_WIDTH, 0.8 + max(2, len(channels))), layout="constrained")
    axes = figure.subplots(len(channels), sharex=True, squeeze=False)[:, 0]
    for panel, channel in zip(axes, channels, strict=True):
        panel.plot(values[:rows, channel], color=COLOURS[GENERATED], linewidth=0.8)
        for join in joins[:MAX_JOINS]:
            panel.axvline(join - 0.5, color="#8a8a8a", linewidth=0.7, linestyle=":")
        panel.set_title(format_channel_label(reference.data.schema.channels[channel], False), loc="left")
    axes[-1].set_xlabel("row")
    return render_figure(
        figure, "The start of a continuous recording", "A new window starts at each dotted line."
    )


def _smooth_life(life: np.ndarray) -> np.ndarray:
    return uniform_filter1d(life, max(1, len(life) // POINTS_PER_LIFE), axis=0, mode="nearest")
