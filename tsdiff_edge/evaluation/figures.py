"""The report's figures of windows."""

from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped, unused-ignore]

from tsdiff_edge.evaluation import signals
from tsdiff_edge.evaluation.comparison import GENERATED, REAL, Comparison
from tsdiff_edge.evaluation.copying import CopyResult
from tsdiff_edge.evaluation.downstream import Readback, select_main_target
from tsdiff_edge.evaluation.measures import Measurements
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
from tsdiff_edge.evaluation.reference import WindowSample

MAX_CHANNELS = 6
MAX_NAMED_TICKS = 24
EMBEDDING_POINTS = 300
POOL_SIZE = 60  # windows from which each trace is selected
TRACE_COLOURS = ("#009e73", "#e69f00", "#882255")
COLUMN_HEADING: Any = {"xycoords": "axes fraction", "textcoords": "offset points", "ha": "center", "size": 12}
CALIBRATION_BINS = 10


@matplotlib.rc_context(STYLE)
def draw_figures(comparison: Comparison, measurements: Measurements) -> list[RenderedFigure]:
    """Return the figures. The first always shows real beside generated windows."""
    plotter = _ComparisonPlotter(comparison)
    figures = [plotter.draw_traces()]
    if comparison.pairs:
        figures += [plotter.draw_marginals(), plotter.draw_autocorrelations(), *plotter.draw_spectra()]
        figures += [plotter.draw_correlations()] if plotter.schema.channels[1:] else []
        figures += [plotter.draw_embeddings()] if np.ptp(plotter.samples[REAL].values, axis=0).any() else []
        figures += [plotter.draw_calibration(readback) for readback in measurements.readbacks]
    return figures + ([_draw_nearest_distances(measurements.copying)] if measurements.copying else [])


class _ComparisonPlotter:
    def __init__(self, comparison: Comparison) -> None:
        self.reference, self.pairs = comparison.reference, comparison.pairs
        self.schema, self.samples = self.reference.data.schema, comparison.select_column_samples()
        errors = signals.compute_marginal_errors(
            self.samples[REAL].values, self.samples[GENERATED].values
        ).mean(axis=0)
        self.channels = sorted(np.argsort(-errors)[:MAX_CHANNELS])
        self.selection_note = (
            f" These {MAX_CHANNELS} channels match least well." if len(errors) > MAX_CHANNELS else ""
        )

    def format_label(self, index: int, with_unit: bool = True) -> str:
        return format_channel_label(self.schema.channels[index], bool(self.schema.regimes), with_unit)

    def draw_traces(self) -> RenderedFigure:
        figure = Figure((WIDE_WIDTH, 0.8 + max(2, len(self.channels))), layout="constrained")
        grid = figure.subplots(len(self.channels), 2, sharex=True, sharey="row", squeeze=False)
        pools = self._select_example_pools()
        for axes, column in zip(grid.T, (REAL, GENERATED), strict=True):
            for (name, pool), colour in zip(pools.items(), TRACE_COLOURS, strict=False):
                values = self.reference.to_display_units(_select_median_window(self.samples[column][pool]))
                for panel, index in zip(axes, self.channels, strict=True):
                    # Draw low-variance traces on top, so that others do not hide them.
                    z_order = 1 + 1 / (1 + values[:, index].std())
                    panel.plot(values[:, index], color=colour, label=name, linewidth=1, zorder=z_order)
                    panel.set_title(self.format_label(index), loc="left")
            axes[0].annotate(COLUMN_LABELS[column].capitalize(), (0.5, 1), (0, 28), **COLUMN_HEADING)
            axes[-1].set_xlabel("row")
        caption = "Typical windows under the same conditions." if self.pairs else "Their conditions differ."
        return render_figure(figure, "Real beside generated windows", caption + self.selection_note)

    def _select_example_pools(self) -> dict[str, np.ndarray]:
        """Return, by legend label, the windows' indices near up to three values of the main condition."""
        count = min(len(sample) for sample in self.samples.values())
        if not (self.pairs and self.schema.conditions):
            return {"": np.arange(min(count, POOL_SIZE))}
        target = select_main_target(self.schema)
        condition, labels = self.schema.conditions[target], self.samples[GENERATED].conditions[:, target]
        distinct, pools = np.unique(labels), {}
        for value in distinct[np.linspace(len(distinct) - 1, 0, len(TRACE_COLOURS)).round().astype(int)]:
            distances = np.abs(labels - value)
            pool = np.argsort(distances, kind="stable")[:POOL_SIZE]
            tolerance = 0 if condition.classes else np.ptp(labels) / 25
            text = condition.classes[int(value)] if condition.classes else f"{value:.3g}"
            pools[f"{condition.name} {'=' if tolerance == 0 else '≈'} {text}"] = pool[
                distances[pool] <= tolerance
            ]
        return pools

    def draw_marginals(self) -> RenderedFigure:
        figure, axes = create_panels(len(self.channels))
        display_values = {
            column: self.reference.to_display_units(sample.values) for column, sample in self.samples.items()
        }
        for panel, index in zip(axes, self.channels, strict=True):
            columns = {column: values[..., index].ravel() for column, values in display_values.items()}
            edges = _compute_bin_edges(columns[REAL], columns[GENERATED])
            for column, values in columns.items():
                panel.stairs(
                    100 * np.histogram(values, edges)[0] / len(values), edges, **get_line_style(column)
                )
            panel.set_xlabel(self.format_label(index))
            panel.locator_params(nbins=3)
        figure.supylabel("% of readings", fontsize=9)
        return render_figure(
            figure, "Marginals", f"The distribution of single readings.{self.selection_note}"
        )

    def _draw_curves(
        self, curve: Callable[[np.ndarray], np.ndarray], x: np.ndarray, names: tuple[str, str]
    ) -> Figure:
        figure, axes = create_panels(len(self.channels))
        for column, sample in self.samples.items():
            curves = curve(sample.values[..., self.channels])
            for panel, index, values in zip(axes, self.channels, curves.T, strict=True):
                panel.plot(x, values, **get_line_style(column))
                panel.set_title(self.format_label(index, with_unit=False))
                panel.locator_params(nbins=4)
        figure.supxlabel(names[0], fontsize=9)
        figure.supylabel(names[1], fontsize=9)
        return figure

    def draw_autocorrelations(self) -> RenderedFigure:
        lags = np.arange(1, self.reference.window // 2 + 1)
        figure = self._draw_curves(signals.compute_autocorrelation, lags, ("lag (rows)", "correlation"))
        return render_figure(figure, "Autocorrelation", "Within windows. Smoothing raises the first lags.")

    def draw_spectra(self) -> list[RenderedFigure]:
        rate = self.schema.sample_rate or 0
        # Hourly readings in hertz would be all zeros.
        rate, unit = (rate, "Hz") if rate >= 1 else (1, "cycles per row")
        frequencies = np.fft.rfftfreq(self.reference.window, 1 / rate)[1:-1]
        names = (f"frequency ({unit})", "power density (dB re variance)")
        power = self._draw_curves(
            lambda values: 10 * np.log10(signals.compute_spectrum(values)), frequencies, names
        )
        envelope = self._draw_curves(
            lambda values: 10 * np.log10(signals.compute_envelope_spectrum(values)), frequencies, names
        )
        return [
            render_figure(power, "Mean spectra", "Too few sampling steps lose power at high frequencies."),
            render_figure(
                envelope, "Envelope spectra", "Repeated impacts, as from a bearing fault, appear as lines."
            ),
        ]

    def draw_correlations(self) -> RenderedFigure:
        figure, axes = create_panels(2, height=2.4)
        names = [name[:20] for name in self.schema.channel_names]
        for panel, column in zip(axes, (REAL, GENERATED), strict=True):
            image = panel.imshow(
                signals.compute_cross_correlation(self.samples[column].values), "RdBu_r", vmin=-1, vmax=1
            )
            panel.set_title(COLUMN_LABELS[column])
            _set_tick_labels(panel, names, names)
        axes[1].tick_params(labelleft=False)
        figure.colorbar(image, ax=axes, shrink=0.6)
        return render_figure(figure, "Cross-channel correlation", "Within windows. The two should match.")

    def draw_embeddings(self) -> RenderedFigure:
        real, generated = (self.samples[column].values[:EMBEDDING_POINTS] for column in (REAL, GENERATED))
        flat = np.concatenate([real, generated]).reshape(2 * len(real), -1)
        with threadpool_limits(1, "openmp"):
            components = PCA(min(20, *flat.shape), random_state=0).fit_transform(flat)
            tsne = TSNE(perplexity=min(30, len(real) / 2), max_iter=500, random_state=0).fit_transform(
                components
            )
        figure, axes = create_panels(2, height=2.4)
        for panel, title, points in zip(axes, ("PCA", "t-SNE"), (components, tsne), strict=True):
            for column, half in zip((REAL, GENERATED), np.split(points, 2), strict=True):
                panel.scatter(
                    half[:, 0],
                    half[:, 1],
                    s=9,
                    alpha=0.55,
                    linewidths=0,
                    c=COLOURS[column],
                    label=COLUMN_LABELS[column],
                )
            panel.set(title=title, xticks=[], yticks=[])
        return render_figure(
            figure, "PCA and t-SNE", "Each dot is a window. A region of one colour occurs in only that data."
        )

    def draw_calibration(self, readback: Readback) -> RenderedFigure:
        condition = self.schema.conditions[readback.target]
        figure, (panel,) = create_panels(1, height=2.6)
        for column, shift in ((REAL, -1), (GENERATED, 1)):
            if column not in self.pairs:
                continue
            requested, predicted = (
                self.pairs[column].other.conditions[:, readback.target],
                readback.predictions[column],
            )
            style = get_line_style(column, real_label="held-out real")
            if condition.classes:
                classes = np.unique(requested)
                recalls = [100 * np.mean(predicted[requested == code] == code) for code in classes]
                panel.bar(classes + 0.2 * shift, recalls, 0.4, color=style["color"], label=style["label"])
            else:
                span = float(np.ptp(self.reference.data.conditions[:, readback.target]))
                _plot_predictions(panel, requested, predicted, span, shift, style)
        panel.set_xlabel(f"{condition.name} requested")
        if condition.classes:
            _set_tick_labels(panel, list(condition.classes), [])
            panel.set_ylabel("% read back correctly")
            caption = "By a model trained on real windows."
        else:
            values = self.reference.data.conditions[:, readback.target]
            panel.plot(*[[values.min(), values.max()]] * 2, color="#bbbbbb", zorder=0, label="exact")
            panel.set_ylabel(f"{condition.name} read back")
            caption = "By a model trained on real windows: the median, and the 10% to 90% range."
        return render_figure(figure, f"Calibration of {condition.name}", caption)


def _select_median_window(sample: WindowSample) -> np.ndarray:
    """Return the (time, channel) window nearest the median level: an outlying unit looks like an error."""
    levels = sample.values.mean(axis=1)
    return sample.values[np.abs(levels - np.median(levels, axis=0)).sum(axis=1).argmin()]


def _plot_predictions(
    panel: Axes, requested: np.ndarray, predicted: np.ndarray, span: float, shift: int, style: dict
) -> None:
    bins = np.rint((requested - np.median(requested)) / span * CALIBRATION_BINS)
    members = [bins == number for number in np.unique(bins)]
    low, middle, high = np.transpose([np.quantile(predicted[member], [0.1, 0.5, 0.9]) for member in members])
    centres = np.array([requested[member].mean() for member in members]) + shift * span / 200
    panel.errorbar(centres, middle, [middle - low, high - middle], marker="o", markersize=3, **style)


def _set_tick_labels(panel: Axes, x_labels: list[str], y_labels: list[str]) -> None:
    if len(x_labels) <= MAX_NAMED_TICKS:
        panel.set_xticks(range(len(x_labels)), x_labels, rotation=90, fontsize=7)
        if y_labels:
            panel.set_yticks(range(len(y_labels)), y_labels, fontsize=7)


def _compute_bin_edges(real: np.ndarray, generated: np.ndarray) -> np.ndarray:
    """Return the edges of about 40 bins, each a multiple of the sensor's resolution to avoid aliasing."""
    low, high = np.quantile(np.concatenate([real, generated]).astype(np.float64), [0.0005, 0.9995])
    readings = np.unique(real).astype(np.float64)
    width = (high - low) / 40 or 1.0
    step = float(np.median(np.diff(readings))) if len(readings) > 1 else width
    width = step * np.ceil(width / step)
    first = readings[0] - step / 2 + width * np.floor((low - readings[0]) / width)
    return np.arange(first, high + 1.5 * width, width)


def _draw_nearest_distances(copying: dict[str, CopyResult]) -> RenderedFigure:
    figure, (panel,) = create_panels(1, height=2.6)
    for column in (column for column in COLOURS if column in copying):
        result = copying[column]
        style = get_line_style(column, real_label="held-out real")
        percentiles = np.linspace(0, 100, len(result.distances))
        panel.plot(np.sort(result.distances), percentiles, **style)
    panel.set(
        xlabel="RMS distance to the nearest training rows (σ)", ylabel="% of windows closer", xlim=(0, None)
    )
    return render_figure(
        figure, "Distance to the training data", "At any shift and level. Copies would be near zero."
    )
