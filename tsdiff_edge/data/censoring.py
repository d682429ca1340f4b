"""Complete the right-censored lifetimes of running units, so that a fit can treat all lives alike.

A running life takes the lifetime of one that outlived it, as in Efron's redistribution to the right. The
completed lifetimes then follow the Kaplan-Meier estimate. As in Buckley and James's regression, this is done
on the residuals of the log lifetime given the conditions.
"""

from dataclasses import replace

import numpy as np
from scipy.stats import rankdata

from tsdiff_edge.data.lifetimes import LifeTable
from tsdiff_edge.data.recordings import Recordings
from tsdiff_runtime.prognosis.projection import encode_features

MIN_FAILURES_PER_COEFFICIENT = 4  # with fewer, lifetimes are taken not to depend on the conditions
REGRESSION_ROUNDS = 5
MIN_CAPPED_ROWS = 1.5  # at hi 1, in the median life, for hi to count as capped


def build_completed_life_table(data: Recordings, hi: np.ndarray) -> LifeTable:
    """Return the `LifeTable` of (row,) `hi`, in which the lives of running units have imputed lifetimes."""
    table = LifeTable.from_hi(data, hi)
    if not data.is_running.any():
        return table
    stops, life_indices = table.spans
    last_rows = np.zeros(len(table.lifetimes), np.intp)
    last_rows[life_indices] = stops - 1
    is_running = data.running_rows[last_rows]
    has_failed = ~is_running & np.isfinite(table.lifetimes)
    if not has_failed.any():
        return table
    row_lives = table.get_life_indices(np.arange(len(hi)))
    row_counts = np.bincount(row_lives)
    typical_decline = np.median(table.decline_rows[has_failed])
    remaining_rows = hi[last_rows] * np.nan_to_num(table.decline_rows, nan=typical_decline)
    lifetimes = np.where(np.isnan(table.lifetimes), row_counts + remaining_rows, table.lifetimes)
    feature_sums = [
        np.bincount(row_lives, column) for column in encode_features(data.schema, data.conditions).T
    ]
    features = np.reshape(feature_sums, (-1, len(row_counts))).T / row_counts[:, None]

    is_used = has_failed | is_running
    lifetimes[is_used] = impute_censored_lifetimes(
        lifetimes[is_used],
        np.where(is_running, lifetimes - remaining_rows, np.nan)[is_used],
        features[is_used],
    )
    is_capped = np.median((lifetimes - 1 - table.decline_rows)[has_failed]) > MIN_CAPPED_ROWS
    decline_fraction = np.median((table.decline_rows / (lifetimes - 1))[has_failed])
    decline_rows = typical_decline if is_capped else decline_fraction * (lifetimes - 1)
    return replace(
        table,
        lifetimes=np.where(is_running, lifetimes, table.lifetimes),
        decline_rows=np.where(is_running, decline_rows, table.decline_rows),
    )


def impute_censored_lifetimes(lifetimes: np.ndarray, ages: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return (life,) `lifetimes`, with imputed values where the (life,) censoring `ages` are not NaN.

    The given lifetime of a censored life is an estimate. It ranks that life among the censored ones, and is
    kept if no other life is known to have lasted longer than its age. `features` is (life, feature).
    """
    is_censored = np.isfinite(ages)
    features = (features - features.mean(axis=0))[:, np.ptp(features, axis=0) > 0]
    design = np.column_stack([np.ones(len(ages)), features / features.std(axis=0)])
    if np.count_nonzero(~is_censored) < MIN_FAILURES_PER_COEFFICIENT * np.linalg.matrix_rank(design):
        design = design[:, :1]
    estimates, bounds = np.log(lifetimes), np.log(ages.clip(min=1))
    completed = estimates
    for _ in range(REGRESSION_ROUNDS if design.shape[1] > 1 else 1):
        fitted = design @ np.linalg.lstsq(design, completed, rcond=1e-6)[0]
        completed = fitted + _redistribute_to_right(estimates - fitted, bounds - fitted)
    return np.where(is_censored, np.exp(completed), lifetimes)


def _redistribute_to_right(estimates: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return (life,) `estimates`, where each with a finite lower bound is a quantile of those above it."""
    censored = np.flatnonzero(np.isfinite(bounds))
    censored = censored[np.argsort(-bounds[censored], kind="stable")]
    donors = np.sort(estimates[np.isnan(bounds)])
    # Stratified probabilities, in the order of each estimate's percentile among the failures above its bound.
    below_bound, below_estimate = (
        np.searchsorted(donors, values[censored]) for values in (bounds, estimates)
    )
    percentiles = (below_estimate - below_bound + 0.5) / (len(donors) - below_bound + 1)
    # They must not depend on the bound, so every group of similar bounds gets the whole range.
    groups = np.array_split(percentiles, max(1, round(len(censored) ** 0.5 / 2)))
    probabilities = np.concatenate([(rankdata(group, "ordinal") - 0.5) / len(group) for group in groups])
    completed = estimates.copy()
    for count, (index, probability) in enumerate(zip(censored, probabilities, strict=True)):
        if len(later_failures := donors[donors > bounds[index]]):
            completed[index] = np.quantile(
                np.append(later_failures, completed[censored[:count]]), probability
            )
    return completed
