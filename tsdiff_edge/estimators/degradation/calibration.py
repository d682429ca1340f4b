"""Weigh the likelihood's powers by how well they predict the remaining lives of held-out units."""

import numpy as np

from tsdiff_edge.estimators.degradation.blocks import FleetBlocks, LifeBlocks
from tsdiff_edge.estimators.degradation.curves import fit_wear_model
from tsdiff_runtime.bundle.degradation import LIKELIHOOD_POWERS, DegradationModel
from tsdiff_runtime.bundle.metadata import Schema
from tsdiff_runtime.prognosis.history import BinnedHistory
from tsdiff_runtime.prognosis.likelihood import WearLikelihood
from tsdiff_runtime.prognosis.projection import WearProjector
from tsdiff_runtime.prognosis.sampling import UnitEvidence, sample_lives

MAX_FOLDS, MAX_CASES, MAX_CUTS_PER_LIFE = 4, 200, 6
SAMPLE_COUNT = 128
KERNEL_WIDTH = 0.03  # in the log of the remaining life plus two blocks
PRIOR_WEIGHTS = np.array([0.25, 0.35, 0.25, 0.12, 0.03])  # of `LIKELIHOOD_POWERS`
PRIOR_LIVES = 4.0  # that `PRIOR_WEIGHTS` count for
STACKING_ITERATIONS = 200


def fit_power_weights(fleet: FleetBlocks, schema: Schema) -> tuple[float, ...]:
    """Return the mixture weights of `LIKELIHOOD_POWERS`, by stacking their cross-validated predictions.

    A power below 1 discounts readings whose errors the model underestimates, as it does with few units.
    """
    failed = [life for life in fleet.lives if len(life.means)]
    fold_count, tested = min(len(failed), MAX_FOLDS), failed[: MAX_CASES // 2]
    cut_count, densities = min(MAX_CASES // len(tested), MAX_CUTS_PER_LIFE), []
    rng = np.random.default_rng(0)
    for fold in range(fold_count if fold_count > 1 else 0):
        held_out = tested[fold::fold_count]
        model = fit_wear_model(fleet, [life for life in fleet.lives if life not in held_out])
        likelihood = WearLikelihood(model, WearProjector(model.projection, schema))
        for life in held_out:
            fractions = (np.arange(cut_count)[::-1] + rng.random()) / cut_count
            densities += _predict_life(model, likelihood, life, fractions)
    cases, weights = np.reshape(densities, (-1, len(LIKELIHOOD_POWERS))), PRIOR_WEIGHTS
    for _ in range(STACKING_ITERATIONS):
        memberships = cases * weights / (cases @ weights)[:, None]
        weights = memberships.sum(axis=0) / cut_count + PRIOR_LIVES * PRIOR_WEIGHTS
    return tuple((weights / weights.sum()).round(4).clip(min=1e-4).tolist())


def _predict_life(
    model: DegradationModel, likelihood: WearLikelihood, life: LifeBlocks, fractions: np.ndarray
) -> list[np.ndarray]:
    """Return (power,) densities of the true remaining life, with the descending `fractions` of it left."""
    block_rows, history = model.noise.block_rows, BinnedHistory(life.means.shape[1], 1)
    densities = []
    for block in (fractions * len(life.means)).astype(int):
        history.add_rows(life.means[block : len(life.means) - history.row_count][::-1])
        bins = history.get_bins()
        bins = bins._replace(counts=bins.counts * block_rows, ages=(bins.ages + 0.5) * block_rows - 0.5)
        row_count = life.row_count - block * block_rows
        evidence = UnitEvidence(round(row_count), 0.0, life.features, likelihood.bind_history(bins))
        samples = sample_lives(model, evidence, SAMPLE_COUNT)
        errors = np.log((samples.remaining_rows / block_rows + 2) / (block + 2)) / KERNEL_WIDTH
        densities.append(samples.tempered_weights @ np.exp(-(errors**2) / 2) + 1e-12)
    return densities
