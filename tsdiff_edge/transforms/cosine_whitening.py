"""The stage that whitens a plant's blocks with a Gaussian prior.

Its mean is a regression on the conditions, the time features and the context rows. Its covariance is diagonal
in the modes: the cosine transform (DCT) along time × the principal axes across columns.
"""

from collections.abc import Callable
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor

from tsdiff_edge.batches.batch import Batch
from tsdiff_edge.batches.mirror_images import add_mirror_images
from tsdiff_edge.batches.plant_rows import PlantRows
from tsdiff_edge.estimators.linear import compute_second_moment
from tsdiff_edge.settings import Settings
from tsdiff_edge.transforms.base import FitContext, Stage
from tsdiff_runtime.bundle.autoregressive import CONTEXT_ROWS
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.engines.inputs import SamplerInputEncoder
from tsdiff_runtime.inputs import CONDITION, TIMING

MAX_FIT_VALUES, MAX_FIT_BLOCKS = 2**23, 8000
LAGGED_ROWS = 3  # the last context rows, which are separate regressors of the mean
RIDGE_PENALTY = 5e-3
CONTEXT_PENALTIES = (RIDGE_PENALTY, 0.05, 0.5, 5.0)
FOLD_SPANS = 16  # consecutive spans of the rows, which go to the two folds in turn
MIN_MODE_VARIANCE = 1e-6


class BlockPrior(NamedTuple):
    """The Gaussian prior of every block in a batch."""

    mean: Tensor  # (batch, time, column)
    has_context: Tensor  # (batch, 1, 1): 1 if all context rows are observed, else 0
    variances: Tensor  # (2, cosine, axis): of the modes without context, and with it

    def map_variances(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `function` of the blocks' (batch, cosine, axis) variances, in a form that export folds."""
        without_context, with_context = function(self.variances[0]), function(self.variances[1])
        return without_context + self.has_context * (with_context - without_context)


class CosineWhitening(Stage):
    cosines: Tensor  # (cosine, time), orthonormal
    axes: Tensor  # (column, axis), orthonormal
    gain: Tensor  # (regressor, time × column): the mean's regression weights
    variances: Tensor  # as in `BlockPrior`

    def __init__(self, metadata: ModelMetadata, settings: Settings) -> None:
        super().__init__(metadata, settings)
        self._shape = row_count, column_count = get_capabilities(metadata).sampler_shape
        assert metadata.plant is not None
        self._has_mean_trajectory = bool(metadata.plant.mean_trajectory)
        shapes = SamplerInputEncoder(metadata).shapes
        regressor_count = (LAGGED_ROWS + 1) * column_count + 2 * (
            shapes[CONDITION][0] + 2 * shapes[TIMING][1]
        )
        cosines = torch.tensor(dct(np.eye(row_count), norm="ortho", axis=0)).float()
        self.register_buffer("cosines", cosines, persistent=False)
        self.register_buffer("axes", torch.eye(column_count))
        self.register_buffer("gain", torch.zeros(regressor_count, row_count * column_count))
        self.register_buffer("variances", torch.ones(2, row_count, column_count))

    @classmethod
    def fit(cls, context: FitContext) -> "CosineWhitening":
        stage = cls(context.metadata, context.settings)
        rng = np.random.default_rng(context.settings.training.seed)
        block_count = min(MAX_FIT_BLOCKS, MAX_FIT_VALUES // int(np.prod(stage._shape)))
        batch = add_mirror_images(context.plant_rows).sample_blocks(rng, block_count, torch.device("cpu"))
        penalties = stage._choose_penalties(context.plant_rows, block_count // 2, rng)
        stage.gain = stage._solve_gain(*stage._compute_products(batch), penalties).flatten(1).float()
        prior = stage.compute_prior(batch)
        residual = batch.values - prior.mean
        residual_rows = residual.flatten(0, 1)
        stage.axes = torch.linalg.eigh(residual_rows.T.double() @ residual_rows.double())[1].float()
        squares, has_context = stage.to_modes(residual).square(), prior.has_context.flatten() > 0
        variances = [squares[~has_context].mean(dim=0), squares[has_context].mean(dim=0)]
        stage.variances = torch.stack(variances) + MIN_MODE_VARIANCE
        return stage

    def compute_prior(self, batch: Batch) -> BlockPrior:
        regressors, has_context = self._build_regressors(batch)
        mean = self._add_mean_trajectory((regressors @ self.gain).view(-1, *self._shape), batch, sign=1)
        return BlockPrior(mean, has_context[:, :, None], self.variances)

    def to_modes(self, rows: Tensor) -> Tensor:
        return self.cosines @ rows @ self.axes

    def to_rows(self, modes: Tensor) -> Tensor:
        return self.cosines.T @ modes @ self.axes.T

    def encode(self, batch: Batch) -> Batch:
        prior = self.compute_prior(batch)
        return batch.with_values(self.to_modes(batch.values - prior.mean) * prior.map_variances(torch.rsqrt))

    def decode(self, batch: Batch) -> Tensor:
        return self.colour_latent(batch.values, self.compute_prior(batch))

    def colour_latent(self, latent: Tensor, prior: BlockPrior) -> Tensor:
        """Return the (batch, time, column) scaled values of a (batch, cosine, axis) `latent`."""
        return prior.mean + self.to_rows(latent * prior.map_variances(torch.sqrt))

    def _compute_products(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the regressors' second moment, and their (regressor, time, column) one with the values."""
        regressors, targets = (
            self._build_regressors(batch)[0],
            self._add_mean_trajectory(batch.values, batch, -1),
        )
        products = (regressors.double().T @ targets.flatten(1).double()).view(-1, *self._shape)
        return compute_second_moment(regressors.double()), products / len(regressors)

    def _solve_gain(self, gram: Tensor, products: Tensor, penalties: Tensor) -> Tensor:
        """Return (regressor, time, column) weights. `penalties` apply to the other columns' context."""
        column_count, gains = self._shape[1], []
        context = torch.arange(len(gram) - (LAGGED_ROWS + 1) * column_count, len(gram)).view(-1, column_count)
        for index, penalty in enumerate(penalties):
            diagonal = torch.full((len(gram),), RIDGE_PENALTY, dtype=gram.dtype)
            diagonal[0], diagonal[context] = 0, penalty
            diagonal[context[:, index]] = RIDGE_PENALTY
            gains.append(torch.linalg.solve(gram + diagonal.diag(), products[..., index]))
        return torch.stack(gains, dim=2)

    def _choose_penalties(self, rows: PlantRows, block_count: int, rng: np.random.Generator) -> Tensor:
        """Return (column,) penalties by two-fold cross-validation.

        A wide table has more regressors than independent blocks, and most columns do not predict each other.
        """
        starts, candidates = rows.block_starts, torch.tensor(CONTEXT_PENALTIES, dtype=torch.float64)
        is_even = np.arange(len(starts)) // max(len(starts) // FOLD_SPANS, 1) % 2 == 0
        folds = [
            self._compute_products(
                rows.build_blocks(rng.choice(starts[mask], block_count), rng, torch.device("cpu"))
            )
            for mask in (is_even, ~is_even)
        ]
        errors = torch.zeros(len(candidates), self._shape[1], dtype=torch.float64)
        for (index, penalty), (fold, (gram, products)) in product(enumerate(candidates), permutations(folds)):
            gain = self._solve_gain(fold[0], fold[1], penalty.expand(self._shape[1]))
            errors[index] += (gain * (torch.tensordot(gram, gain, 1) - 2 * products)).sum(dim=(0, 1))
        return candidates[errors.argmin(dim=0)]

    def _add_mean_trajectory(self, rows: Tensor, batch: Batch, sign: int) -> Tensor:
        """Return `rows` + `sign` × a batch process's mean trajectory, which is in the last time features."""
        if not self._has_mean_trajectory:
            return rows
        assert batch.time_features is not None
        trajectory = batch.time_features[..., -self._shape[1] :]
        return rows + trajectory if sign > 0 else rows - trajectory

    def _build_regressors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the (batch, regressor) values, and (batch, 1) ones where all context rows are observed."""
        time_features = batch.time_features
        assert time_features is not None
        assert batch.observed is not None
        assert batch.mask is not None
        has_context = batch.mask[:, :CONTEXT_ROWS].flatten(1).amin(dim=1, keepdim=True)
        covariates = torch.cat(
            [batch.condition, time_features[:, CONTEXT_ROWS], time_features[:, -CONTEXT_ROWS]], dim=1
        )
        observed = self._add_mean_trajectory(batch.observed, batch, sign=-1)
        lagged_rows = observed[:, CONTEXT_ROWS - LAGGED_ROWS : CONTEXT_ROWS].flatten(1)
        with_context = torch.cat([covariates, lagged_rows, observed[:, :CONTEXT_ROWS].mean(dim=1)], dim=1)
        return torch.cat([covariates * (1 - has_context), with_context * has_context], dim=1), has_context
