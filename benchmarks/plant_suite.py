"""Score six real plants at default settings: discriminators, rules, timetable, batches and imputation."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import ks_2samp
from sklearn.ensemble import HistGradientBoostingRegressor

from harness import ROOT, BenchmarkCase, CachedModel, Result, get_plant_csv, render_rows, run_benchmarks
from tsdiff_edge.data.timing import get_local_times
from tsdiff_edge.evaluation.copying import CopyCheck
from tsdiff_edge.evaluation.discriminators import (
    discriminate_rows,
    discriminate_with_cnn,
    discriminate_with_trees,
)
from tsdiff_edge.evaluation.series_sample import cut_random_windows
from tsdiff_export.onnx_export import export_sampler
from tsdiff_export.student import Student
from tsdiff_runtime import Generator
from tsdiff_runtime.backends.cpu import CpuBackend
from tsdiff_runtime.engines.autoregressive.decoder.compiled import CompiledDecoder
from tsdiff_runtime.rules import split_channels

CONTINUOUS_PLANTS, BATCH_PLANTS = ("wind", "turbine", "hvac", "water"), ("nylon", "dryer")
DISCRIMINATORS = {"trees": discriminate_with_trees, "rows": discriminate_rows, "CNN": discriminate_with_cnn}
WINDOW_COUNT, RECORDING_COUNT, SCORED_ROWS = 1200, 40, 1728
LONG_ROWS = 25_000  # per recording, for a million in total
ROWS_PER_DAY, DAY_COUNT, DRAW_COUNT = 1440, 3, 256  # the air handler has one row per minute
FIGURE_PATH = "docs/results/plants.png"
FIGURE_PANELS = (
    ("wind", "Wind turbine", 7 * 144, {"power": "power in kW"}),
    ("hvac", "Air handler", 3 * ROWS_PER_DAY, {"supply_air_temperature": "supply air in °F"}),
    ("water", "Water network", 7 * 24, {"L_T1": "tank level in m", "F_PU2": "pump flow in l/s"}),
)


def get_model(name: str) -> CachedModel:
    return CachedModel(name, get_plant_csv(name))


def run_discriminators(
    model: CachedModel, values: np.ndarray, names: tuple[str, ...] = tuple(DISCRIMINATORS)
) -> Result:
    real = model.reference.cut_sample(model.reference.draw_starts(0, WINDOW_COUNT)[: len(values)])
    generated = model.reference.build_paired_sample(real, values[: len(real)])
    return {name: DISCRIMINATORS[name](real, generated).accuracy for name in names}


def format_max_violation_rate(generator: Generator, values: np.ndarray) -> str:
    """Return the largest fraction of rows that violate any one rule, as a percentage."""
    columns = split_channels(values, generator.metadata.schema.channel_names)
    return (
        f"{max((rule.find_violations(columns).mean() for rule in generator.metadata.rules), default=0):.3%}"
    )


def build_untrained_generator(model: CachedModel) -> Generator:
    """Return a generator with the model's Gaussian and decoder, and a network that outputs zero."""
    teacher, metadata = model.run.build_teacher(), model.run.metadata
    backend = CpuBackend(metadata, export_sampler(Student.from_prior(teacher), metadata)[0])
    return Generator(
        metadata, backend, "", decode=CompiledDecoder(metadata, teacher.decoder.export_weights())
    )


def measure_windows(name: str) -> Result:
    model = get_model(name)
    generator = model.load_generator()
    values = generator.generate(WINDOW_COUNT, seed=0).values
    real = model.reference.cut_sample(model.reference.draw_starts(0, WINDOW_COUNT))
    untrained_scores = run_discriminators(
        model, build_untrained_generator(model).generate(WINDOW_COUNT, seed=0).values, ("trees",)
    )
    return {
        "plant": name,
        **run_discriminators(model, values),
        "trees, network untrained": untrained_scores["trees"],
        "copied": CopyCheck(model.reference)(
            model.reference.build_paired_sample(real, values[: len(real)])
        ).fraction,
        "worst rule": format_max_violation_rate(generator, values),
        "steps": model.get_bundle().manifest.steps,
        "train + export, s": round(model.get_total_seconds()),
    }


def measure_recordings(name: str) -> Result:
    model = get_model(name)
    generator, window = model.load_generator(), model.run.metadata.window
    values = generator.generate(RECORDING_COUNT, length=LONG_ROWS, seed=0).values
    first, last = (
        cut_random_windows(part, {}, np.full(RECORDING_COUNT, SCORED_ROWS), window, 0)[0][:WINDOW_COUNT]
        for part in (values[:, :SCORED_ROWS], values[:, -SCORED_ROWS:])
    )
    return {
        "plant": name,
        **run_discriminators(model, first),
        "trees, at the end": run_discriminators(model, last, ("trees",))["trees"],
        "worst rule": format_max_violation_rate(generator, values),
    }


def measure_timetable() -> Result:
    """Return the correlation between the generated and the real mean daily profile."""
    model = get_model("hvac")
    output = model.load_generator().generate(
        RECORDING_COUNT, length=DAY_COUNT * ROWS_PER_DAY, start="2027-03-01T00:00", seed=0
    )
    data = model.run.data
    minutes = get_local_times(data, np.arange(len(data.values))) // 60 % ROWS_PER_DAY
    real = pd.DataFrame(data.values, columns=output.channels).groupby(minutes).mean()
    generated = pd.DataFrame(
        output.values.reshape(-1, ROWS_PER_DAY, len(output.channels)).mean(0), columns=output.channels
    )
    return {
        name: np.corrcoef(real[name], generated[name])[0, 1]
        for name in ("supply_air_fan_status", "supply_air_temperature")
    }


def measure_phases() -> Result:
    model = get_model("nylon")
    output, real_lengths = (
        model.load_generator().generate(500, batches=True, seed=0),
        np.diff(model.run.data.bounds),
    )
    phase_sequences = [rows[:length, 0] for rows, length in zip(output.values, output.lengths, strict=True)]
    in_order = [
        sequence[np.diff(sequence, prepend=0) != 0].tolist() == [1, 2, 3, 4, 5]
        for sequence in phase_sequences
    ]
    return {
        "five phases in order": np.mean(in_order),
        "durations, KS p": ks_2samp(output.lengths, real_lengths).pvalue,
    }


def measure_imputed_power() -> Result:
    """Score the power that is imputed from the wind speeds of the held-out recordings."""
    model = get_model("wind")
    frame, is_training, generator = (
        pd.read_csv(get_plant_csv("wind")),
        model.run.training_mask,
        model.load_generator(),
    )
    power = generator.metadata.schema.channel_names.index("power")
    draws = np.hstack(
        [
            generator.generate(DRAW_COUNT, fill=recording[["time", "wind_speed"]], seed=0).values[..., power]
            for _, recording in frame[~is_training].groupby("run")
        ]
    )
    trees = HistGradientBoostingRegressor(random_state=0).fit(
        frame[is_training][["wind_speed"]], frame.power[is_training]
    )
    real, (low, high) = frame.power[~is_training].to_numpy(), np.quantile(draws, [0.05, 0.95], axis=0)
    unconditioned = split_channels(
        generator.generate(WINDOW_COUNT, seed=0).values, generator.metadata.schema.channel_names
    )
    excess_power = unconditioned["power"] - unconditioned["curve_power"]
    return {
        "rows": len(real),
        "RMSE, kW": round(np.sqrt(np.mean((draws.mean(axis=0) - real) ** 2))),
        "boosted trees": round(
            np.sqrt(np.mean((trees.predict(frame[~is_training][["wind_speed"]]) - real) ** 2))
        ),
        "in the 90% interval": np.mean((real >= low) & (real <= high)),
        "300 kW above the curve, windows": f"{np.mean(excess_power > 300):.2%}",
        "… real": f"{np.mean(frame.power - frame.curve_power > 300):.2%}",
    }


def draw_figure() -> Result:
    """Save the README's figure of real and generated days."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    plots = iter(figure.subplots(sum(len(panel[-1]) for panel in FIGURE_PANELS), 2, sharey="row"))
    for name, title, row_count, axis_labels in FIGURE_PANELS:
        frame, generator = pd.read_csv(get_plant_csv(name)), get_model(name).load_generator()
        real = frame[frame.run == frame.run.mode()[0]][:row_count]
        output = generator.generate(length=row_count, start=real.time.iloc[0], seed=0)
        days = np.arange(row_count) / generator.metadata.schema.sample_rate / 86_400
        for channel, label in axis_labels.items():
            series = real[channel], output.values[0, :, output.channels.index(channel)]
            for plot, values, source, colour in zip(
                next(plots), series, ("real", "generated"), "kr", strict=True
            ):
                plot.plot(days, values, colour, linewidth=0.6)
                plot.set_title(f"{title}, {label}: {source}", loc="left", fontsize=9)
    figure.supxlabel("days", fontsize=9)
    figure.savefig(ROOT / FIGURE_PATH, dpi=90)
    return {"figure": FIGURE_PATH}


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "windows": (
                [BenchmarkCase(measure_windows, (name,)) for name in (*CONTINUOUS_PLANTS, *BATCH_PLANTS)],
                render_rows,
            ),
            "recordings": (
                [BenchmarkCase(measure_recordings, (name,)) for name in CONTINUOUS_PLANTS],
                render_rows,
            ),
            "timetable": ([BenchmarkCase(measure_timetable, ())], render_rows),
            "phases": ([BenchmarkCase(measure_phases, ())], render_rows),
            "picture": ([BenchmarkCase(draw_figure, ())], render_rows),
            "driven": ([BenchmarkCase(measure_imputed_power, ())], render_rows),
        },
    )
