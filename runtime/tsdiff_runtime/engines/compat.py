"""Migrate the series model of formats 1 and 2."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.gaussian.model import SPLINE_COUNT, SeriesModel, evaluate_splines
from tsdiff_runtime.schedules import compute_hi_excess, find_hi_index

RENAMED_ARRAYS = {
    "looks": "summaries",  # only format 1 has this key
    "moves": "transition_counts",
    "rhythm": "periodicity",
    "smooth_guess": "smooth_predictor",
    "fleet_share": "fleet_weights",
    "fall_rows": "decline_rows",
    "fall_shares": "decline_fractions",
}
FORMAT1_KNOTS = (0, 0.02, 0.07, 0.15, 0.26, 0.4, 0.58, 0.78, 1, 1.35, 2)
FIT_POINTS = 64  # per life, and lives per fleet


def load_series_model(stored: Mapping[str, np.ndarray], metadata: ModelMetadata) -> SeriesModel:
    """Return the model from the arrays of any format. Raise KeyError or ValueError if they are invalid."""
    model = SeriesModel.from_arrays(
        {"life_log_factor": np.empty(0)}
        | {RENAMED_ARRAYS.get(key, key): array for key, array in stored.items()},
        metadata,
    )
    # Format 2 flags the arrays that it copied from a run directory of format 1.
    is_format1 = "looks" in stored or np.any(stored.get("is_format1", 0))
    if not is_format1 or find_hi_index(metadata.schema) is None:
        return model
    curves = model.level.reshape(len(model.level), -1, SPLINE_COUNT, model.level.shape[2])
    return replace(model, level=(_fit_change_of_basis(model) @ curves).reshape(model.level.shape))


def _fit_change_of_basis(model: SeriesModel) -> np.ndarray:
    """Return the (spline, knot) least-squares map from format 1's level curves to splines.

    Those curves are linear between `FORMAT1_KNOTS`. Above hi = 1, their position is 1 plus the fraction of
    the time at the cap that is still to come, which depends on the lifetime, so the fit is over drawn lives.
    """
    fractions = np.linspace(0, 1, FIT_POINTS)
    # Every knot appears once, so that the fit is determined where no life reaches.
    old_positions, new_positions = (
        [np.append(FORMAT1_KNOTS, fractions)],
        [np.append(FORMAT1_KNOTS, fractions)],
    )
    for score, quantile in zip(
        np.random.default_rng(0).standard_normal(FIT_POINTS * model.has_wear), fractions, strict=False
    ):
        row_count, decline_rows = model.get_lifetime(score, quantile)
        remaining_rows = fractions * (row_count - 1)
        hi = np.minimum(remaining_rows / decline_rows, 1)
        old_positions.append(
            hi + np.clip((remaining_rows - decline_rows) / max(row_count - 1 - decline_rows, 1), 0, 1)
        )
        new_positions.append(hi + compute_hi_excess(remaining_rows, decline_rows))
    old_position = np.concatenate(old_positions)
    old_curves = np.transpose(
        [np.interp(old_position, FORMAT1_KNOTS, one_hot) for one_hot in np.eye(len(FORMAT1_KNOTS))]
    )
    return np.linalg.lstsq(evaluate_splines(np.concatenate(new_positions)), old_curves, rcond=None)[0].astype(
        np.float32
    )
