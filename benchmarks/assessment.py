"""Measure `assess`: its calibration, the faults that it finds, Tennessee Eastman against PCA, and its cost.

The networks are left untrained: none takes part in an assessment, and their speed is the same.
"""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from harness import (
    CACHE,
    COMMAND,
    MINIMAL_TRAINING,
    BenchmarkCase,
    CachedModel,
    Result,
    get_data_directory,
    get_plant_csv,
    render_rows,
    run_benchmarks,
)
from speed import PEAK_MEMORY_SCRIPT
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.estimators.assessment import fit_assessment_model
from tsdiff_runtime import Generator
from tsdiff_runtime.assessment.assessor import assess_data
from tsdiff_runtime.io.tables.table import WINDOW_COLUMN

PLANTS = ("wind", "turbine", "hvac", "water", "nylon", "dryer")
ALARM_SCORE, SHIFT_COUNT, FAULTY_WINDOWS = 0.99, 4, 300
# Each takes a channel's readings in one window, its standard deviation with a random sign, its readings in
# another window, and a random generator.
FAULTS = {
    "offset": lambda values, size, other, rng: values + 0.5 * size,
    "drift": lambda values, size, other, rng: values + size * np.linspace(0, 1, len(values)),
    "stuck": lambda values, size, other, rng: values[0],
    "noise": lambda values, size, other, rng: values + 0.2 * size * rng.normal(size=len(values)),
    "spike": lambda values, size, other, rng: values + 4 * size * (rng.permutation(len(values)) == 0),
    "broken tie": lambda values, size, other, rng: other,
}
FALSE_ALARM_RATES = (0.01, 0.05)
PCA_EXPLAINED_VARIANCE = 0.9
SPEED_MODELS, SPEED_ROWS = ("wind", "FD001"), 30_000
MEMORY_ROWS = (200_000, 1_000_000)


def get_untrained_run(name: str):
    return CachedModel(name, get_plant_csv(name), settings=MINIMAL_TRAINING).run


def build_span_frame(data: Recordings, row_mask: np.ndarray, window: int, shift: int = 0) -> pd.DataFrame:
    """Return the whole windows of each span of `row_mask`, after its first `shift` rows, as one machine."""
    frames = [
        pd.DataFrame(
            data.values[start + shift : stop - (stop - start - shift) % window],
            columns=data.schema.channel_names,
        )
        for start, stop in zip(*data.find_spans(row_mask), strict=True)
    ]
    return pd.concat(frames, keys=range(len(frames)), names=[WINDOW_COLUMN]).reset_index(level=0)


def measure_calibration(name: str) -> Result:
    """Return how often real windows raise an alarm: the validation rows, and the future of shorter data."""
    run = get_untrained_run(name)
    data, window, result = run.data, run.metadata.window, {"plant": name}
    is_early = np.arange(len(data.values)) < 0.75 * len(data.values)
    for split, training_mask in (("validation", run.training_mask), ("last quarter", is_early)):
        model = fit_assessment_model(data, training_mask, run.metadata)
        assessments = [
            assess_data(build_span_frame(data, ~training_mask, window, shift), run.metadata, model)
            for shift in range(0, window, window // SHIFT_COUNT)
        ]
        scores = np.concatenate([assessment["anomaly_score"] for assessment in assessments])
        result |= {
            f"{split}: windows": len(assessments[0]),
            f"{split}: above 0.99": f"{np.mean(scores > ALARM_SCORE):.1%}",
            f"{split}: above 0.9": f"{np.mean(scores > 0.9):.0%}",
            f"{split}: episodes": sum(len(verdict.episodes) for verdict in assessments[0].verdicts),
        }
    return result


def measure_detection(name: str) -> Result:
    """Return the windows that score above 0.99 with one faulty channel, and how many of those name it."""
    run, rng = get_untrained_run(name), np.random.default_rng(0)
    data, window, model = run.data, run.metadata.window, run.fit_assessment_model()
    starts = data.starts(window, ~run.training_mask)
    analog_channels = [index for index, values in enumerate(data.values.T) if len(np.unique(values)) > 20]
    deviations, result, is_named = data.values.std(axis=0), {"plant": name}, []
    for kind, inject_fault in FAULTS.items():
        windows, others = (data.cut(rng.choice(starts, FAULTY_WINDOWS), window) for _ in range(2))
        channels = rng.choice(analog_channels, FAULTY_WINDOWS)
        for values, other, channel in zip(windows, others, channels, strict=True):
            size = deviations[channel] * rng.choice([-1, 1])
            values[:, channel] = inject_fault(values[:, channel], size, other[:, channel], rng)
        assessment = assess_data(windows, run.metadata, model)
        is_found = assessment["anomaly_score"] > ALARM_SCORE
        is_named += list(
            (assessment["top_channel"] == np.array(data.schema.channel_names)[channels])[is_found]
        )
        result[kind] = f"{is_found.mean():.0%}"
    return result | {"right channel": f"{np.mean(is_named):.0%}"}


def compute_pca_statistics(normal: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    """Return Hotelling's T² and the squared prediction error of each row of `values`."""
    variances, axes = (array[..., ::-1] for array in np.linalg.eigh(np.corrcoef(normal.T)))
    count = np.searchsorted(variances.cumsum() / variances.sum(), PCA_EXPLAINED_VARIANCE) + 1
    squares = ((values - normal.mean(axis=0)) / normal.std(axis=0) @ axes) ** 2
    return {"T²": (squares / variances)[:, :count].sum(axis=1), "SPE": squares[:, count:].sum(axis=1)}


def measure_tennessee(window: int, rate: float) -> Result:
    """Return the faulty test rows above a threshold that `rate` of the normal test run's rows exceed."""
    directory = get_data_directory("conditions") / "tennessee"
    training, test = (pd.read_csv(directory / f"{part}.csv") for part in ("train", "test"))
    normal = training[training.pop("fault") == "normal"]
    is_normal = (test.pop("fault") == "normal").to_numpy()
    run = CachedModel("tennessee-normal", normal, settings=MINIMAL_TRAINING | {"data.window": window}).run
    assessment = assess_data(test, run.metadata, run.fit_assessment_model())
    scores = assessment.to_dataframe()
    # Undated rows are counted from 0, and each takes the score of its window.
    row_counts = scores.time - scores.groupby("machine").time.shift(fill_value=-1)
    statistics = {"assess": scores.anomaly_score.repeat(row_counts).to_numpy()}
    windows = np.repeat(np.arange(len(scores)), row_counts.astype(int))
    arrays = (frame.drop(columns="run").to_numpy() for frame in (normal, test))
    for name, values in compute_pca_statistics(*arrays).items():
        statistics[name] = values
        statistics[f"{name}, window mean"] = pd.Series(values).groupby(windows).transform("mean").to_numpy()
    thresholds = {
        name: np.quantile(values[is_normal], 1 - rate, method="higher") for name, values in statistics.items()
    }
    return {
        "window": window,
        "false alarms": f"{rate:.0%}",
        **{
            name: f"{np.mean(values[~is_normal] > thresholds[name]):.1%}"
            for name, values in statistics.items()
        },
        "normal above 0.99": f"{np.mean(statistics['assess'][is_normal] > ALARM_SCORE):.0%}",
        "normal run": assessment.verdicts[0].status,
        "faulty runs with an episode": sum(bool(verdict.episodes) for verdict in assessment.verdicts[1:]),
    }


def measure_cpu_microseconds(operation) -> float:
    """Return the least CPU time per row of two calls."""
    seconds = []
    for _ in range(2):
        start = time.process_time()
        operation()
        seconds.append(time.process_time() - start)
    return round(min(seconds) / SPEED_ROWS * 1e6, 2)


def get_untrained_bundle(name: str) -> Path:
    """Return a bundle with a student of one step, which generates the fastest."""
    path = get_data_directory("cmapss") / "train_FD001.txt" if name == "FD001" else get_plant_csv(name)
    return CachedModel(name, path, settings=MINIMAL_TRAINING).get_bundle(1).path


def measure_assessment_speed(name: str) -> Result:
    """Return CPU microseconds per row of one recording, in memory and as a CSV file."""
    generator, path = Generator.load(get_untrained_bundle(name), "cpu"), CACHE / f"assessed-{name}.csv"
    generate = partial(generator.generate, length=SPEED_ROWS, seed=0)
    operations = {
        "generate": generate,
        "assess": partial(generator.assess, generate().values),
        "generate to CSV": partial(generator.write, path, length=SPEED_ROWS, seed=0, force=True),
        "assess from CSV": partial(generator.assess, path),
    }
    return {"model": name} | {
        key: measure_cpu_microseconds(operation) for key, operation in operations.items()
    }


def measure_assessment_memory(row_count: int) -> Result:
    """Return the command's peak memory on the wind turbine's rows, repeated."""
    path, table = CACHE / "assessed-long.csv", pd.read_csv(get_plant_csv("wind")).drop(columns="run")
    table = table.iloc[np.arange(row_count) % len(table)]
    table.assign(time=pd.date_range("2018", periods=row_count, freq="10min")).to_csv(path, index=False)
    options = "--model", get_untrained_bundle("wind"), "--out", CACHE / "assessment.csv", "--force"
    output = subprocess.check_output(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *COMMAND, "assess", path, *options]
    )
    return {
        "rows": row_count,
        "file, MB": round(path.stat().st_size / 1e6),
        "peak, MB": round(int(output.split()[-1]) / 1e6),
    }


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "calibration": ([BenchmarkCase(measure_calibration, (name,)) for name in PLANTS], render_rows),
            "faults": ([BenchmarkCase(measure_detection, (name,)) for name in PLANTS], render_rows),
            "tennessee": (
                [
                    BenchmarkCase(measure_tennessee, (window, rate))
                    for window in (16, 48)
                    for rate in FALSE_ALARM_RATES
                ],
                render_rows,
            ),
            "speed": (
                [BenchmarkCase(measure_assessment_speed, (name,)) for name in SPEED_MODELS],
                render_rows,
            ),
            "memory": (
                [BenchmarkCase(measure_assessment_memory, (count,)) for count in MEMORY_ROWS],
                render_rows,
            ),
        },
    )
