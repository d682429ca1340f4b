"""Fit what the decoder has besides its network: the columns' statistics, and regressions of their values."""

import numpy as np
import torch
from torch import Tensor

from tsdiff_edge.batches.plant_rows import PlantRows
from tsdiff_edge.models.decoder.dataset import EARLY_AGE, DecoderDataset
from tsdiff_edge.models.decoder.network import RowDecoder
from tsdiff_runtime.engines.autoregressive.decoder.tables import build_tables
from tsdiff_runtime.engines.autoregressive.kernel.layout import COLUMN_REGRESSORS, LAG_COUNT, VALUE_FEATURES
from tsdiff_runtime.rules import Rule

FIT_VALUES, MIN_FIT_ROWS, FIT_ITERATIONS, RIDGE_ROWS = 2**17, 4000, 4, 1.0
MIN_ROWS_PER_REGRESSOR = 2
# A regressor is dropped unless its squared t-statistic exceeds about this. Above 1, it allows for residuals
# that are correlated in time, and for the many regressors of a wide table that are irrelevant.
RELEVANCE_THRESHOLD = 4.0
RELEVANCE_ITERATIONS, MAX_PENALTY = 3, 1e6  # per reweighting, and in rows
MAX_MEDIAN_RESIDUAL = 0.05  # in standard deviations


def fit_decoder(
    decoder: RowDecoder, rows: PlantRows, rules: tuple[Rule, ...], rng: np.random.Generator
) -> None:
    """Fit the statistics and the regressions of `decoder`: everything but the network's weights."""
    statistics = decoder.statistics
    statistics.fit(
        torch.tensor(rows.quantized.T)[:, None],
        torch.tensor(rows.position > 0),
        rules,
        rows.list_class_masks(),
    )
    sampled = rng.permutation(len(rows))[: max(MIN_FIT_ROWS, FIT_VALUES // len(statistics.columns))]

    def compute_states() -> np.ndarray:
        ages, has_time = np.full(len(sampled), EARLY_AGE), np.ones(len(sampled), bool)
        return DecoderDataset(decoder, rows).compute_states(sampled, ages, has_time)

    _fit_level_regression(decoder, rows, sampled, compute_states())
    states = compute_states()  # now with the predictions of that regression
    residuals = np.median(np.abs(states["value"] - states["predicted"]), axis=0)
    residuals = np.minimum(residuals + 0.1, MAX_MEDIAN_RESIDUAL * np.median(states["scale"], axis=0))
    statistics.median_residual[:, 0, 0] = torch.tensor(residuals)
    _fit_step_regression(decoder, states[rows.position[sampled] > LAG_COUNT])


def _fit_level_regression(
    decoder: RowDecoder, rows: PlantRows, sampled: np.ndarray, states: np.ndarray
) -> None:
    """Regress every value on the earlier columns of its row, the conditions and a batch's mean trajectory."""
    assert rows.metadata.plant is not None
    covariates = torch.tensor(np.hstack([rows.features[sampled], rows.time_features[sampled]]))
    features, covariate_count = (
        torch.tensor(states["features"][..., :VALUE_FEATURES]).flatten(1),
        covariates.shape[1],
    )
    trajectory_count = states.shape[1] * bool(rows.metadata.plant.mean_trajectory)
    used = [*range(rows.features.shape[1]), *range(covariate_count - trajectory_count, covariate_count)]
    has_formula = build_tables(rows.metadata, decoder.export_weights()).columns["formula"] >= 0
    for index in np.flatnonzero(~has_formula).tolist():
        count, column = index * VALUE_FEATURES, states[:, index]
        regressors = torch.cat([features[:, :count], covariates[:, used]], dim=1)
        resolution = 1 / float(np.median(column["scale"]))
        gain = fit_robust_regression(regressors, torch.tensor(column["standardized"]), resolution)
        decoder.level_gain[index, :count], decoder.covariate_gain[index, used] = gain[:count], gain[count:]


def _fit_step_regression(decoder: RowDecoder, states: np.ndarray) -> None:
    """Regress every step on the memory of all columns, and on the steps of the earlier columns of its row."""
    steps, per_column = torch.tensor(states["steps"][..., 0]), torch.tensor(states["column_regressors"])
    shared = torch.tensor(states["shared_regressors"]).transpose(1, 2).flatten(1)
    for index in range(states.shape[1]):
        regressors = torch.cat([steps[:, :index], shared, per_column[:, index]], dim=1)
        is_usable = steps[:, index] != 0  # a repeat is a separate component of the mixture
        if is_usable.sum() > MIN_ROWS_PER_REGRESSOR * regressors.shape[1]:
            initial_scale = 3 * float(decoder.statistics.median_step[index])
            gain = fit_robust_regression(regressors[is_usable], steps[is_usable, index], 1.0, initial_scale)
            parts = gain.split([index, shared.shape[1], COLUMN_REGRESSORS])
            decoder.row_gain[index, :index], decoder.history_gain[index] = parts[:2]
            decoder.autoregressive_gain[index] = parts[2]


def fit_robust_regression(
    regressors: Tensor, target: Tensor, resolution: float, initial_scale: float = np.inf
) -> Tensor:
    """Return sparse least-squares gains, reweighted for Cauchy errors so that rare jumps do not bias them.

    Every regressor has a separate ridge penalty, by automatic relevance determination (MacKay, 1992).
    """
    gains, kept = torch.zeros(regressors.shape[1]), torch.arange(regressors.shape[1])
    regressors, target = regressors.double(), target.double()
    residuals, scale, penalties = (
        target,
        torch.tensor(initial_scale),
        torch.full_like(gains, RIDGE_ROWS).double(),
    )
    for iteration in range(FIT_ITERATIONS):
        is_kept = penalties < MAX_PENALTY
        kept, penalties, regressors = kept[is_kept], penalties[is_kept], regressors[:, is_kept]
        weights = 1 / (1 + (residuals / scale) ** 2)
        weighted = regressors.T * weights
        gram, moments = weighted @ regressors, weighted @ target
        one_row = gram.diagonal() / len(target) + 1e-9
        noise = RELEVANCE_THRESHOLD * (weights * residuals**2).mean()
        for _ in range(RELEVANCE_ITERATIONS if iteration else 0):
            covariance = torch.linalg.inv(gram + torch.diag(one_row * penalties))
            determined = 1 - one_row * penalties * covariance.diagonal()
            penalties = noise * determined / (one_row * (covariance @ moments) ** 2 + 1e-300)
            penalties = penalties.clamp(RIDGE_ROWS, MAX_PENALTY)
        gain = torch.linalg.solve(gram + torch.diag(one_row * penalties), moments)
        residuals = target - regressors @ gain
        scale = 2 * residuals.abs().median() + resolution / 2
    gains[kept] = gain.float()
    return gains
