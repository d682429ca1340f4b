"""Measure whether the output follows the request: a battery's health, a plant's faults, and the season."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from harness import ROOT, BenchmarkCase, CachedModel, Result, get_data_directory, render_rows, run_benchmarks
from tsdiff_runtime import Generator

BRIEF_TRAINING = {"training.updates": 1000, "distillation.updates": 200, "distillation.pairs": 2000}
MODELS = {
    "battery": ("battery/cycles_train.csv", {"data.run_column": "batch"} | BRIEF_TRAINING),
    "tennessee": (
        "tennessee/train.csv",
        {"data.run_column": "run", "data.labels": ["fault"], "data.window": 16},
    ),
    "solar": ("solar/train.csv", BRIEF_TRAINING),
}
HI_VALUES, HI_HALF_WIDTH, BATCH_COUNT = (0.9, 0.5, 0.05), 0.05, 200
ONSET_ROW, EPISODE_ROWS, EPISODE_COUNT, COMPARED_TAGS = 50, 160, 32, 3
YEAR_COUNT, ROWS_PER_YEAR, FIRST_DAY = 10, 365 * 48, "2030-01-01"
FIGURE_PATH = "docs/results/conditions.png"


def get_path(name: str) -> Path:
    return get_data_directory("conditions") / name


def load_generator(name: str) -> Generator:
    path, settings = MODELS[name]
    return CachedModel(f"conditions-{name}", get_path(path), settings=settings).load_generator()


def measure_capacity(hi: float) -> Result:
    cycles = pd.read_csv(get_path(MODELS["battery"][0])).groupby("batch").last()
    real = cycles["ah"][(cycles["hi"] - hi).abs() <= HI_HALF_WIDTH]
    batches = load_generator("battery").generate(BATCH_COUNT, batches=True, hi=hi, seed=0)
    generated = np.array([np.nanmax(batch[:, batches.channels.index("ah")]) for batch in batches.values])
    return {
        "hi": hi,
        **{f"{label} mean, Ah": float(np.mean(x)) for label, x in (("real", real), ("generated", generated))},
        **{f"{label} σ": float(np.std(x)) for label, x in (("real", real), ("generated", generated))},
    }


def read_tennessee(part: str, fault: str) -> np.ndarray:
    table = pd.read_csv(get_path(f"tennessee/{part}.csv"))
    return table[table["fault"] == fault].drop(columns=["run", "fault"]).to_numpy()


def measure_normal_rows(kind: str) -> Result:
    if kind == "real test run":
        rows = read_tennessee("test", "normal")
    else:
        count, length = (1000, None) if kind == "windows" else (16, 960)
        rows = np.vstack(
            load_generator("tennessee").generate(count, length=length, fault="normal", seed=0).values
        )
    normal = read_tennessee("train", "normal")
    scores = (rows - normal.mean(axis=0)) / normal.std(axis=0)
    return {
        "normal rows": kind,
        "beyond 6 σ": f"{(np.abs(scores) > 6).any(axis=1).mean():.2%}",
        "largest spread ratio": float(scores.std(axis=0).max()),
    }


def generate_episodes(fault: str) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
    """Return the test run's first rows, generated (episode, row, tag) ones, and the most changed tags."""
    real, normal = read_tennessee("test", fault)[:EPISODE_ROWS], read_tennessee("train", "normal")
    episodes = load_generator("tennessee").generate(
        EPISODE_COUNT, length=ONSET_ROW + EPISODE_ROWS, fault=fault, onset=ONSET_ROW, seed=0
    )
    changes = np.abs(real - normal.mean(axis=0)).mean(axis=0) / normal.std(axis=0)
    tags = {episodes.channels[index]: int(index) for index in np.argsort(-changes)[:COMPARED_TAGS]}
    return real, episodes.values, tags


def measure_onset(fault: str) -> Result:
    real, episodes, tags = generate_episodes(fault)
    course = episodes[:, ONSET_ROW:].mean(axis=0)
    correlations = {name: np.corrcoef(real[:, i], course[:, i])[0, 1] for name, i in tags.items()}
    return {"fault": fault, "correlation": ", ".join(f"{name} {r:.2f}" for name, r in correlations.items())}


def generate_years() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the real rows and the generated ones, indexed by time."""
    years = load_generator("solar").generate(
        YEAR_COUNT, length=ROWS_PER_YEAR, start=f"{FIRST_DAY}T00:00", seed=0
    )
    times = np.tile(pd.date_range(FIRST_DAY, periods=ROWS_PER_YEAR, freq="30min"), YEAR_COUNT)
    real = pd.read_csv(get_path(MODELS["solar"][0]), index_col="time", parse_dates=True)
    return real, pd.DataFrame(np.vstack(years.values), pd.DatetimeIndex(times), list(years.channels))


def measure_seasons() -> Result:
    real, generated = generate_years()
    correlations = (
        real.groupby(real.index.month).mean().corrwith(generated.groupby(generated.index.month).mean())
    )
    return {
        **{f"{name}, correlation of monthly means": correlations[name] for name in ("temp_air", "ac_power")},
        **{
            f"{label}, most power from 23:00 to 03:00, W": table.between_time("23:00", "03:00")[
                "ac_power"
            ].max()
            for label, table in (("real", real), ("generated", generated))
        },
    }


def draw_figure() -> Result:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    *fault_rows, season_row = figure.subplots(3, COMPARED_TAGS)
    for plots, fault in zip(fault_rows, ("F01", "F06"), strict=True):
        real, episodes, tags = generate_episodes(fault)
        for plot, (name, index) in zip(plots, tags.items(), strict=True):
            plot.plot(np.arange(-ONSET_ROW, EPISODE_ROWS), episodes[:4, :, index].T, "C1", linewidth=0.6)
            plot.plot(real[:, index], "C0", linewidth=1)
            plot.set_title(f"Fault {int(fault[1:])}: {name}, by rows since the onset", loc="left", fontsize=9)
    real, generated = generate_years()
    for plot, name in zip(season_row, real.columns, strict=True):
        for table, colour in ((generated[:ROWS_PER_YEAR], "C1"), (real.loc["2012"], "C0")):
            plot.plot(table[name].groupby(table.index.dayofyear).mean(), colour, linewidth=0.7)
        plot.set_title(f"Solar: {name}, by day of the year", loc="left", fontsize=9)
    figure.savefig(ROOT / FIGURE_PATH, dpi=90)
    return {"figure": FIGURE_PATH}


if __name__ == "__main__":
    kinds = ("real test run", "windows", "recordings")
    run_benchmarks(
        __doc__,
        {
            "health": ([BenchmarkCase(measure_capacity, (hi,)) for hi in HI_VALUES], render_rows),
            "normal": ([BenchmarkCase(measure_normal_rows, (kind,)) for kind in kinds], render_rows),
            "onsets": ([BenchmarkCase(measure_onset, (fault,)) for fault in ("F01", "F06")], render_rows),
            "seasons": ([BenchmarkCase(measure_seasons, ())], render_rows),
            "picture": ([BenchmarkCase(draw_figure, ())], render_rows),
        },
    )
