"""The tables of docs/results/prognosis.md: the life left and the forecasts of held-out units."""

import numpy as np

from harness import (
    MINIMAL_TRAINING,
    BenchmarkCase,
    CachedModel,
    Result,
    get_data_directory,
    render_rows,
    run_benchmarks,
)
from tsdiff_edge.data.load import load_recordings
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.estimators.degradation import fit_degradation
from tsdiff_edge.evaluation.backtest import (
    CUT_FRACTIONS,
    cut_life,
    find_held_out_lives,
    measure_reading_coverage,
    predict_remaining_lives,
)
from tsdiff_edge.training.teacher import load_teacher
from tsdiff_runtime.prognosis.filter import DegradationFilter

FOLD_COUNT = 5
HI_CAP = 125  # cycles
FLEETS = ("FD001", "FD003")


def load_fleet(name: str, part: str = "train") -> Recordings:
    if name == "batteries":
        paths = [
            get_data_directory("conditions") / "battery" / f"lives_{part}.csv" for part in ("train", "test")
        ]
        return load_recordings(paths, run_column="cell", run_to_failure=True)
    return load_recordings(get_data_directory("cmapss") / f"{part}_{name}.txt")


def format_by_cut(fractions: np.ndarray) -> str:
    """Format (life, cut) fractions as their mean for every cut, and then overall."""
    return " / ".join(f"{mean:.0%}" for mean in fractions.mean(axis=0)) + f": {fractions.mean():.1%}"


def measure_remaining_lives(name: str) -> Result:
    """Cross-validate the degradation model over the fleet's units."""
    data, predictions, lifetimes = load_fleet(name), [], []
    unit_folds = np.arange(len(data)).repeat(np.diff(data.bounds)) % FOLD_COUNT
    for fold in np.unique(unit_folds):
        model, lives = (
            fit_degradation(data, unit_folds != fold),
            find_held_out_lives(data, unit_folds != fold),
        )
        assert model is not None
        predictions.append(predict_remaining_lives(model, data, lives))
        lifetimes += [[life.stop - life.start] for life in lives]
    true, median, low, high = np.moveaxis(np.concatenate(predictions), 2, 0)
    return {
        "fleet": name,
        "cases": true.size,
        "covered": format_by_cut((low <= true) & (true <= high)),
        "mean width ÷ life": format_by_cut((high - low) / lifetimes),
        "mean error ÷ life": format_by_cut(np.abs(median - true) / lifetimes),
    }


def measure_test_error(name: str) -> Result:
    """Score the life left on the last row of NASA's test engines."""
    data, test = load_fleet(name), load_fleet(name, "test")
    model, errors = fit_degradation(data, np.ones(len(data.values), bool)), []
    assert model is not None
    true = np.loadtxt(get_data_directory("cmapss") / f"RUL_{name}.txt")
    for index, remaining_rows in enumerate(true):
        context, tracker = cut_life(test, test.rows(index), 1)[0], DegradationFilter(model, data.schema)
        tracker.update(context.values, context.conditions, context.regimes)
        summary = tracker.summarize()
        error = min(summary.rul, HI_CAP) - min(remaining_rows, HI_CAP)
        errors.append((error**2, summary.rul_low <= remaining_rows <= summary.rul_high))
    squared_error, coverage = np.mean(errors, axis=0)
    return {"fleet": name, "RMSE": f"{squared_error**0.5:.2f}", "covered": f"{coverage:.0%}"}


def measure_readings(name: str) -> Result:
    """Forecast every later reading of held-out units, with a network that has not learned yet."""
    data, coverages = load_fleet(name), []
    for fold in range(len(data) if len(data) <= FOLD_COUNT else 1):
        is_held_out = np.arange(len(data)) % FOLD_COUNT == fold
        training, held_out = (
            data.select(np.flatnonzero(mask).tolist()) for mask in (~is_held_out, is_held_out)
        )
        model = CachedModel(f"{name}-fold-{fold}", training, settings=MINIMAL_TRAINING)
        generator = load_teacher(model.run.path, steps=1)
        for life in map(held_out.rows, range(len(held_out))):
            cuts = (cut_life(held_out, life, fraction) for fraction in CUT_FRACTIONS)
            coverages.append([measure_reading_coverage(generator, *cut, 0) for cut in cuts])
    return {"fleet": name, "units": len(coverages), "covered": format_by_cut(np.array(coverages))}


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            table: ([BenchmarkCase(measure, (name,)) for name in names], render_rows)
            for table, measure, names in (
                ("lives", measure_remaining_lives, (*FLEETS, "batteries")),
                ("test", measure_test_error, FLEETS),
                ("readings", measure_readings, (*FLEETS, "batteries")),
            )
        },
    )
