"""Propose a real recording's life for a model without a degradation model, as in formats 1 and 2."""

import numpy as np

from tsdiff_runtime.engines.gaussian.sampler import SeriesSampler
from tsdiff_runtime.schedules import InferredLife

LISTED_HI_ERROR = 0.005
SHORT_LIFE_LOG_WEIGHT = -7.0  # of a lifetime with fewer rows than the recording


def propose_prior_lives(
    sampler: SeriesSampler, conditions: np.ndarray, listed_hi: np.ndarray, is_hi_known: bool, rows: np.ndarray
) -> tuple[list[InferredLife], np.ndarray, np.ndarray]:
    """Return a life from the fleet's prior for every row of (candidate, condition) values on the last row.

    The (candidate,) arrays are the lifetimes' normal scores and their log weights, which compare the lives
    with the (row,) `listed_hi` on `rows`. If `is_hi_known`, the lives end at the hi in `conditions`.
    """
    row_count, count, rng = len(listed_hi), len(conditions), np.random.default_rng(0)
    scores = rng.standard_normal(count)
    shifted_scores = scores + sampler.compute_life_shifts(conditions)
    lifetimes = list(
        map(
            sampler.model.get_lifetime,
            shifted_scores,
            rng.random(count),
            sampler.compute_life_factors(conditions),
        )
    )
    (life_rows, decline_rows), fractions = np.transpose(lifetimes), (np.arange(count) + 0.5) / count
    remaining_rows = fractions * np.maximum(life_rows - row_count, 0)
    if is_hi_known:
        last_hi = conditions[:, sampler.design.hi_index]
        plateau_rows = fractions * np.maximum(life_rows - row_count - decline_rows, 0)
        remaining_rows = np.where(last_hi < 1, last_hi * decline_rows, decline_rows + plateau_rows)
    hi = np.clip((remaining_rows[:, None] + row_count - 1 - rows) / decline_rows[:, None], 0, 1)
    hi_errors = np.nan_to_num(hi - listed_hi[rows])
    # The scores were proposed from a standard normal, whose density is divided out.
    log_weights = SHORT_LIFE_LOG_WEIGHT * (remaining_rows + row_count > life_rows + 1) + scores**2 / 2
    log_weights -= np.log1p(np.mean(np.square(hi_errors), axis=1) / LISTED_HI_ERROR**2) * 2
    return list(map(InferredLife, lifetimes, remaining_rows)), scores, log_weights
