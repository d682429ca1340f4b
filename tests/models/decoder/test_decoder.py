"""The loss is the likelihood of what the kernel samples, from the memory that the kernel keeps."""

import dataclasses

import numpy as np
import pytest
import torch

from released.models import get_model_directory
from tsdiff_edge.batches.plant_rows import PlantRows
from tsdiff_edge.models.decoder.column_statistics import ColumnStatistics
from tsdiff_edge.models.decoder.dataset import EARLY_AGE, DecoderDataset
from tsdiff_edge.models.decoder.histogram import fit_histogram
from tsdiff_edge.models.decoder.holds import fit_hold_logits
from tsdiff_edge.models.decoder.likelihood import compute_log_probabilities
from tsdiff_edge.models.decoder.regressions import fit_robust_regression
from tsdiff_edge.training.run import Run
from tsdiff_runtime.bundle import Bundle
from tsdiff_runtime.bundle.autoregressive import LOOKAHEAD_ROWS, PlantMetadata, QuantizedColumn
from tsdiff_runtime.bundle.metadata import ConditionTable, ModelMetadata, Schema
from tsdiff_runtime.engines.autoregressive.class_effects import ClassEffects
from tsdiff_runtime.engines.autoregressive.decoder.compiled import CompiledDecoder
from tsdiff_runtime.engines.autoregressive.decoder.interface import DecoderInputs
from tsdiff_runtime.engines.autoregressive.kernel.layout import BIN_COUNT, COARSE_SPANS, LOGITS
from tsdiff_runtime.engines.autoregressive.moments import MomentTables, RowMoments
from tsdiff_runtime.engines.bundles import open_decoder


@pytest.fixture(scope="module")
def run(plant_run):
    return Run.load(plant_run)


@pytest.fixture(scope="module")
def decoder(run):
    return run.build_teacher().decoder


@pytest.fixture(scope="module")
def rows(run):
    return PlantRows.from_recordings(run.data, run.training_mask, run.metadata)


def build_inputs(rows, first_row, row_count, result_count=1):
    """Return the inputs for real rows, with a noisy coarse sample and nothing observed."""
    rng, span = np.random.default_rng(0), slice(first_row, first_row + row_count + LOOKAHEAD_ROWS)
    shape = (result_count, *rows.quantized[span].shape)
    moments = MomentTables(rows.metadata).evaluate(rows.covariates)
    return DecoderInputs(
        np.broadcast_to(rows.standardized[span] + rng.normal(0, rows.metadata.plant.noise, shape[1:]), shape),
        None,
        rng.random((result_count, 2, *shape[1:])),
        np.hstack([rows.features[span], rows.time_features[span]])[None].repeat(result_count, 0),
        *(np.broadcast_to(array, rows.quantized.shape)[span] for array in moments),
        np.zeros(shape[:2], bool),
    )


def randomize_moments(rows, monkeypatch):
    """Return `rows` with a location and a scale that differ by row and by class."""
    rng, effects = np.random.default_rng(1), ClassEffects(rows.metadata)
    assert effects.first_levels
    offsets, scales = rng.normal(0, 3, effects.offsets.shape), rng.uniform(0.5, 2, effects.scales.shape)
    initialize = ClassEffects.__init__

    def initialize_with_effects(self, metadata):
        initialize(self, metadata)
        self.offsets, self.scales, self.is_empty = offsets, scales, False

    monkeypatch.setattr(ClassEffects, "__init__", initialize_with_effects)
    (location, scale), shape = rows.moments, rows.quantized.shape
    moments = RowMoments(location + scale * rng.normal(0, 0.3, shape), scale * rng.uniform(0.7, 1.4, shape))
    monkeypatch.setattr(MomentTables, "evaluate", lambda *_: moments)
    return dataclasses.replace(rows)


def test_a_point_mass_and_a_gap_get_separate_bins():
    values = np.concatenate([np.zeros(300), np.random.default_rng(0).normal(5000, 100, 2000).round()])
    edges, counts = fit_histogram(values, np.ones_like(values))
    assert (len(counts), counts.sum()) == (BIN_COUNT, len(values))
    assert (*edges[:2], counts[0]) == (-0.5, 0.5, 300)
    assert counts[1] <= 2
    assert edges[2] > 4500


def test_an_analyser_keeps_its_period_from_any_phase(decoder, rows):
    index = [column.name for column in decoder.statistics.columns].index("direction")
    held = np.random.default_rng(0).normal(0, 100, 400).round().repeat(7)
    weights = decoder.export_weights()
    weights["hold_logits"][index] = 2 * fit_hold_logits(held, np.arange(len(held)) > 0)
    weights["head_weight"][index, LOGITS], weights["head_bias"][index, LOGITS] = 0, 3
    compiled = CompiledDecoder(rows.metadata, weights)
    values = compiled.decode_rows(compiled.create_memory(40), build_inputs(rows, 0, 60, 40), range(60))
    changes = [np.flatnonzero(np.diff(result)) for result in values[..., index]]
    assert np.mean(np.concatenate([np.diff(result) for result in changes]) % 7 == 0) > 0.95
    assert len({result[0] for result in changes}) > 2


def test_holds_of_irregular_length_are_left_to_the_network():
    rng = np.random.default_rng(0)
    lengths = np.where(rng.random(3000) < 0.9, 1, rng.integers(5, 30, 3000))  # a pump that is off at times
    values = rng.normal(size=len(lengths)).repeat(lengths)
    assert not fit_hold_logits(values, np.arange(len(values)) > 0).any()


def test_a_regression_drops_the_irrelevant_regressors_of_a_wide_table():
    rng = np.random.default_rng(0)
    regressors = rng.normal(size=(600, 200))
    target = 2 * regressors[:, 0] - regressors[:, 1] + rng.normal(size=600)
    gains = fit_robust_regression(torch.tensor(regressors), torch.tensor(target), 0.0).numpy()
    np.testing.assert_allclose(gains[:2], [2, -1], atol=0.15)
    assert np.sum(gains[2:] ** 2) < 0.1  # least squares gives 0.5


def test_the_range_includes_a_rare_class_just_beyond_a_saturation_level():
    values = np.random.default_rng(0).normal(0, 100, 20_000).round().clip(max=100)
    values[:5] = 110
    plant = PlantMetadata((QuantizedColumn("x", deviation=100),), 0.1)
    metadata = ModelMetadata(Schema("test", ()), 48, ConditionTable(((),), (1,)), (), {}, plant=plant)
    statistics, is_rare = ColumnStatistics(metadata), values == 110
    arguments = torch.tensor(values, dtype=torch.float32)[None, None], torch.arange(len(values)) > 0, ()
    for class_masks, expected in (([], 100), ([is_rare], 110)):
        statistics.fit(*arguments, class_masks)
        assert statistics.high.item() == expected


@torch.no_grad()
@pytest.mark.parametrize("has_varying_moments", [False, True])
@pytest.mark.parametrize(("first_position", "row_count"), [(20, EARLY_AGE), (0, 2 * EARLY_AGE)])
def test_the_kernel_gives_the_probabilities_that_training_maximizes(
    decoder, rows, monkeypatch, has_varying_moments, first_position, row_count
):
    """Training replays an early row from where decoding began, and a later one from a checkpoint."""
    rows = randomize_moments(rows, monkeypatch) if has_varying_moments else rows
    first_row, ages = int(np.flatnonzero(rows.position == first_position)[0]), np.arange(row_count)
    inputs = build_inputs(rows, first_row, row_count)
    observed = np.full(inputs.coarse.shape, np.nan)
    observed[0, ::12, ::2] = rows.quantized[first_row:][: observed.shape[1] : 12, ::2]
    compiled = CompiledDecoder(rows.metadata, decoder.export_weights())
    _, (actual,) = compiled.score_rows(
        compiled.create_memory(1),
        inputs._replace(observed=observed),
        range(row_count),
        rows.quantized[first_row + ages],
    )

    means = [inputs.coarse[0, ages[:, None] + np.arange(*span)].mean(axis=1) for span in COARSE_SPANS]
    distances = -ages % 12
    upcoming = observed[0, (ages + distances).clip(max=observed.shape[1] - 1)]
    is_near = ~np.isnan(upcoming) & (distances <= LOOKAHEAD_ROWS)[:, None]
    lookahead = np.stack([*means, np.where(is_near, upcoming, 0), is_near / (1 + distances[:, None])], axis=2)
    batch = DecoderDataset(decoder, rows).build_batch(first_row + ages, ages, ages >= 0, lookahead)
    expected = compute_log_probabilities(decoder, batch).T.numpy()
    np.testing.assert_array_equal(np.isnan(actual), ~np.isnan(observed[0, :row_count]))
    is_compared = ~np.isnan(actual) & (expected > -30)
    assert is_compared.mean() > 0.8
    np.testing.assert_allclose(actual[is_compared], expected[is_compared], atol=2e-3)


@pytest.mark.parametrize("name", ["direction", "current"])
def test_values_are_sampled_in_proportion_to_their_probability(decoder, rows, name):
    index, count = [column.name for column in decoder.statistics.columns].index(name), 10_000
    first_row, compiled = (
        int(np.flatnonzero(rows.position == 40)[0]),
        CompiledDecoder(rows.metadata, decoder.export_weights()),
    )
    memory = compiled.create_memory(1)
    compiled.score_rows(memory, build_inputs(rows, first_row, 20), range(20), rows.quantized[first_row:][:20])
    inputs, targets = (
        build_inputs(rows, first_row + 20, 1, count),
        np.tile(rows.quantized[first_row + 20], (count, 1, 1)),
    )
    targets[..., index] = np.nan
    samples = compiled.score_rows(memory.repeat(count, 0), inputs, range(1), targets)[0][:, 0, index]

    candidates = np.arange(*np.quantile(samples, [0.1, 0.9], method="lower"))
    targets[: len(candidates), 0, index] = candidates
    scores = compiled.score_rows(memory.repeat(count, 0), inputs, range(1), targets)[1]
    expected = np.exp(scores[: len(candidates), 0, index]).cumsum()
    assert len(candidates) > 10
    np.testing.assert_allclose((samples == candidates[:, None]).mean(axis=1).cumsum(), expected, atol=0.02)


@pytest.mark.parametrize("name", ["works", "pumps", "batches"])
def test_the_kernel_samples_what_a_released_graph_samples(name):
    """A rounding error changes a draw now and then, and with it the rest of that result."""
    directory, result_count, row_count = get_model_directory(2, name), 64, 24
    run, bundle = Run.load(directory / "run"), Bundle.read(directory / "model.tsdiff")
    rows = PlantRows.from_recordings(run.data, run.training_mask, run.metadata)
    inputs = build_inputs(rows, 10, row_count, result_count)
    is_observed = np.random.default_rng(0).random(inputs.coarse.shape) < 0.05
    inputs = inputs._replace(
        observed=np.where(is_observed, rows.quantized[10:][: is_observed.shape[1]], np.nan)
    )
    inputs.resets[::2, 9] = True
    actual, expected = (
        decoder.decode_rows(decoder.create_memory(result_count), inputs, range(row_count))
        for decoder in (
            CompiledDecoder(run.metadata, run.build_teacher().decoder.export_weights()),
            open_decoder(bundle, None),
        )
    )
    assert (actual == expected).all(axis=(1, 2)).mean() > 0.85
