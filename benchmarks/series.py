"""Rebuild the tables of docs/results/recordings.md. Finished cases are cached."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import cmapss_scores
from harness import CACHE, BenchmarkCase, BenchmarkModel, BenchmarkTable, Result, render_rows, run_benchmarks
from predictive_score import compute_predictive_score
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.evaluation import discriminators
from tsdiff_edge.evaluation.alignment import encode_labels
from tsdiff_edge.evaluation.continuity import discriminate_joins, measure_block_line, measure_drift
from tsdiff_edge.evaluation.features import compute_roughness_ratio
from tsdiff_edge.evaluation.lifetimes import compute_life_scores, extract_real_lives
from tsdiff_edge.evaluation.matching import match_conditions
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_runtime import Windows
from tsdiff_runtime.engines.gaussian.joins import compute_join_rows

WINDOW, WINDOWS_PER_RECORDING = 48, 100
RECORDING_COUNT = 100
FLEET_SIZE, LARGE_FLEET_SIZE = 100, 1000  # lives
DRAW_COUNT = 200
HORIZON, GAP_ROWS = 30, 20  # rows
MASKED_CHANNEL_COUNT = 4
TIMED_VALUES = 2**26


def convert_to_recordings(model: BenchmarkModel, windows: Windows) -> Recordings:
    """Return generated results as `Recordings` with the model's schema, without their padding rows."""
    schema, (count, row_count, _) = model.run.metadata.schema, windows.values.shape
    is_valid = (
        np.arange(row_count)
        < (np.full(count, row_count) if windows.lengths is None else windows.lengths)[:, None]
    )
    conditions_by_name = {
        name: np.broadcast_to(values.reshape(count, -1), is_valid.shape)[is_valid]
        for name, values in windows.conditions.items()
    }
    conditions, regimes = encode_labels(conditions_by_name, schema, int(is_valid.sum()), "The output")
    bounds = np.cumsum([0, *is_valid.sum(axis=1)])
    return Recordings(
        schema, windows.values[is_valid], conditions, regimes, bounds, tuple(map(str, range(count)))
    )


def standardise_recordings(model: BenchmarkModel, data: Recordings) -> list[np.ndarray]:
    return np.split(model.reference.standardise_values(data.values, data.regimes), data.bounds[1:-1])


def measure_continuity(name: str, hi: float) -> Result:
    model = cmapss_scores.get_cmapss_model(name, WINDOW)
    generator, metadata = model.load_generator(), model.run.metadata
    row_count = WINDOWS_PER_RECORDING * metadata.window
    data = convert_to_recordings(model, generator.generate(RECORDING_COUNT, length=row_count, hi=hi, seed=0))
    values = np.array(standardise_recordings(model, data))
    joins = discriminate_joins(
        list(values), [compute_join_rows(metadata, 0, index, row_count) for index in range(RECORDING_COUNT)]
    )
    mean_drift, deviation_drift, _ = measure_drift(
        values[:, : row_count // 10], values[:, -row_count // 10 :]
    )
    return {
        "model": f"{name}, hi {hi:g}",
        "join discriminator": joins.accuracy,
        "drift of the mean, σ": "{:.3f} ± {:.3f}".format(*mean_drift),
        "of the deviation": "{:.1%} ± {:.1%}".format(*deviation_drift),
        "block-rate line, dB": round(measure_block_line(values, metadata.window, metadata.hop_range), 2),
    }


def measure_cut_windows(name: str, source: str) -> Result:
    """Score windows cut at random offsets, and independent ones, against real ones of equal conditions."""
    model = cmapss_scores.get_cmapss_model(name, WINDOW)
    generator, reference = model.load_generator(), model.reference
    # Real engines are steady only at hi 1.
    steady_request = {
        "n": 4 * RECORDING_COUNT,
        "length": WINDOWS_PER_RECORDING * WINDOW,
        "hi": 1,
    }
    request = {"n": LARGE_FLEET_SIZE, "lives": True} if source == "lives" else steady_request
    data = convert_to_recordings(model, generator.generate(seed=0, **request))
    starts = np.random.default_rng(0).permutation(data.starts(reference.window))[: reference.sample_size]
    # Windows are grouped by recording, so that a discriminator cannot memorize a recording.
    cut_sample = replace(reference.cut_sample(starts, data), groups=data.get_recording_indices(starts))
    pair = match_conditions(reference, reference.draw_starts(0, len(reference.training_starts)), cut_sample)
    row: Result = {"model": name, "cut from": source}
    for label, generated in (
        ("cut", pair.other),
        ("independent", model.generate_paired(generator, pair.real)),
    ):
        row[f"LSTM, {label}"] = discriminators.discriminate_with_lstm(pair.real, generated).accuracy
        row[f"trees, {label}"] = discriminators.discriminate_with_trees(pair.real, generated).accuracy
        row[f"roughness, {label}"] = compute_roughness_ratio(pair.real.values, generated.values)
    return row


def measure_lives(name: str) -> Result:
    model = cmapss_scores.get_cmapss_model(name, WINDOW)
    generator = model.load_generator()
    scores = compute_life_scores(
        extract_real_lives(model.reference),
        standardise_recordings(
            model, convert_to_recordings(model, generator.generate(LARGE_FLEET_SIZE, lives=True, seed=0))
        ),
    )
    row: Result = {"model": name, "median life ÷ real": scores.median_ratio, "KS test's p": scores.p_value}
    return row | {
        "between-unit variance ÷ real": scores.between_unit_ratio,
        "within-unit": scores.within_unit_ratio,
    }


def measure_rul_errors(name: str, window: int) -> Result:
    """Return the errors of RUL models that are trained on only generated lives, and on real ones."""
    model = cmapss_scores.get_cmapss_model(name, WINDOW)
    generator, data = model.load_generator(), model.run.data

    def compute_mean_error(get_fleet: Callable[[int], Recordings]) -> float:
        seeds = range(cmapss_scores.SEED_COUNT)
        return float(
            np.mean([_compute_rul_error(model, name, get_fleet(seed), window, seed) for seed in seeds])
        )

    def generate_fleet(count: int, seed: int) -> Recordings:
        return convert_to_recordings(model, generator.generate(count, lives=True, seed=seed))

    def sample_real_fleet(seed: int) -> Recordings:
        return data.select(np.random.default_rng(seed).permutation(len(data))[:FLEET_SIZE].tolist())

    real_rmse = compute_mean_error(lambda _: data)
    errors = {
        f"{count:,} generated": compute_mean_error(partial(generate_fleet, count))
        for count in (FLEET_SIZE, LARGE_FLEET_SIZE)
    }
    errors[f"{FLEET_SIZE} real"] = (
        compute_mean_error(sample_real_fleet) if len(data) > FLEET_SIZE else real_rmse
    )
    row = {"model": name, "window": window, "all real": f"{real_rmse:.2f}"}
    return row | {label: f"{rmse:.2f} ({rmse / real_rmse:.3f})" for label, rmse in errors.items()}


def _compute_rul_error(model: BenchmarkModel, name: str, fleet: Recordings, window: int, seed: int) -> float:
    """Return the test RMSE after training on `fleet`, a tenth of whose units selects the epoch."""
    reference = Reference(model.run.data, model.run.training_mask, window)
    starts = np.random.default_rng(seed).permutation(fleet.starts(window))
    is_validation = fleet.get_recording_indices(starts) % 10 == seed
    training, validation = (
        reference.cut_sample(starts[mask][: cmapss_scores.TRAINING_WINDOW_COUNT], fleet)
        for mask in (~is_validation, is_validation)
    )
    test = reference.cut_last_windows(cmapss_scores.load_test_engines(model, name))
    return compute_predictive_score(fleet.schema, training, validation, test, seed=seed)


def measure_imputation(name: str, task: str) -> Result:
    """Score forecasts or imputations on the held-out engines, given their sensors but not hi or regime."""
    model, rng = cmapss_scores.get_cmapss_model(name, WINDOW), np.random.default_rng(0)
    generator, data, scores = model.load_generator(), model.run.data, []
    for engine in np.flatnonzero(~model.run.training_mask[data.bounds[:-1]])[:10]:
        for seed in range(4):
            true_values = data.values[data.rows(engine)]
            true_values = true_values[: rng.integers(2 * HORIZON + GAP_ROWS, len(true_values) + 1)]
            is_missing = _draw_missing_mask(task, true_values.shape, rng)
            observed = np.where(is_missing, np.nan, true_values)
            if task == "continue":
                draws = generator.generate(
                    DRAW_COUNT, continue_from=observed, length=HORIZON, seed=seed
                ).values.reshape(DRAW_COUNT, -1)
            else:
                draws = generator.generate(DRAW_COUNT, fill=observed, seed=seed).values[:, is_missing]
            scores.append(_score_draws(draws, true_values, is_missing, model, rng))
    crps, linear, last, coverage = np.concatenate(scores, axis=1).mean(axis=1)
    return {
        "model": name,
        "task": task,
        "CRPS": crps,
        "linear": linear,
        "last value": last,
        "90% intervals cover": f"{coverage:.1%}",
    }


def _draw_missing_mask(task: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    is_missing = np.zeros(shape, bool)
    if task == "continue":
        is_missing[-HORIZON:] = True
    elif task == "rows":
        is_missing[rng.integers(1, shape[0] - GAP_ROWS) + np.arange(GAP_ROWS)] = True
    elif task == "channels":
        is_missing[shape[0] // 2 : -1, rng.choice(shape[1], MASKED_CHANNEL_COUNT, replace=False)] = True
    else:
        is_missing[1:] = rng.random((shape[0] - 1, shape[1])) < 0.3
    return is_missing


def _score_draws(
    draws: np.ndarray,
    true_values: np.ndarray,
    is_missing: np.ndarray,
    model: BenchmarkModel,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (4, missing value): the standardized CRPS of `draws` and of both baselines, and the coverage."""
    rows, expected = np.arange(len(true_values)), true_values[is_missing]
    deviations = np.broadcast_to(model.run.metadata.channel_deviations, true_values.shape)[is_missing]
    rank_weights = (2 * np.arange(len(draws)) - len(draws) + 1)[:, None] / len(draws) / (len(draws) - 1)
    crps = np.abs(draws - expected).mean(axis=0) - (rank_weights * (np.sort(draws, axis=0) - expected)).sum(
        axis=0
    )
    linear = np.transpose(
        [
            np.interp(rows, rows[~column_mask], column[~column_mask])
            for column, column_mask in zip(true_values.T, is_missing.T, strict=True)
        ]
    )
    last = np.take_along_axis(true_values, np.maximum.accumulate(rows[:, None] * ~is_missing), axis=0)
    # Readings are rounded, so the true value gets a random rank among the draws that equal it.
    quantile = (
        (draws < expected).sum(axis=0) + rng.random(len(expected)) * ((draws == expected).sum(axis=0) + 1)
    ) / (len(draws) + 1)
    errors = [crps, np.abs(linear[is_missing] - expected), np.abs(last[is_missing] - expected)]
    return np.array([*(error / deviations for error in errors), np.abs(quantile - 0.5) <= 0.45])


def measure_speed(name: str) -> Result:
    """Return row rates relative to plain windows, in CPU time so that other processes matter little."""
    generator, path = cmapss_scores.get_cmapss_model(name, WINDOW).load_generator(), CACHE / "speed.h5"
    window, channels = generator.metadata.window_shape
    row_count = TIMED_VALUES // max(channels, 16)
    requests = {"windows": {"n": row_count // window}, "1 recording": {"length": row_count}}
    requests["100 windows long"] = {
        "n": max(1, row_count // window // WINDOWS_PER_RECORDING),
        "length": WINDOWS_PER_RECORDING * window,
    }
    rates = {}
    for label, request in requests.items():
        job_rows, seconds = generator.create_job(**request).layout.valid_row_count, []
        for _ in range(3):
            started = time.process_time()
            generator.write(path, force=True, **request)
            seconds.append(time.process_time() - started)
        rates[label] = job_rows / min(seconds)
    path.unlink()
    window_rate = rates.pop("windows")
    return {"model": name, **{f"{label} ÷ windows": rate / window_rate for label, rate in rates.items()}}


SUBSETS = ("FD001", "FD004")
TABLES: dict[str, BenchmarkTable] = {
    "lives": ([BenchmarkCase(measure_lives, (name,)) for name in SUBSETS], render_rows),
    "life-errors": (
        [BenchmarkCase(measure_rul_errors, (name, rows)) for name in SUBSETS for rows in (48, 96)],
        render_rows,
    ),
    "unknowns": (
        [
            BenchmarkCase(measure_imputation, ("FD001", task))
            for task in ("continue", "rows", "channels", "cells")
        ],
        render_rows,
    ),
    "continuous": ([BenchmarkCase(measure_continuity, ("FD001", hi)) for hi in (1, 0.3)], render_rows),
    "cut": (
        [
            BenchmarkCase(measure_cut_windows, case)
            for case in (*((name, "lives") for name in SUBSETS), ("FD001", "recordings"))
        ],
        render_rows,
    ),
    "speed": ([BenchmarkCase(measure_speed, ("FD001",))], render_rows),
}

if __name__ == "__main__":
    run_benchmarks(__doc__, TABLES)
