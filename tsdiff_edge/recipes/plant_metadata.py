"""Fit the plant recipe's metadata: its quantized columns, its time structure and its latent regimes."""

import dataclasses

import numpy as np
import torch
from msgspec.structs import replace
from scipy.stats import trim_mean

from tsdiff_edge.batches.mirror_images import add_mirror_images
from tsdiff_edge.batches.plant_rows import PlantRows, read_covariates, sample_segments
from tsdiff_edge.data.columns import fit_column, fit_initial_totals, sort_columns
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.resolution import fit_channel_resolution
from tsdiff_edge.data.rows import concatenate_ranges
from tsdiff_edge.data.timing import (
    compute_hour_fractions,
    fit_batch_durations,
    fit_life_durations,
    get_local_times,
)
from tsdiff_edge.estimators.linear import fit_ridge
from tsdiff_edge.recipes.latent_regimes import fit_latent_regimes, round_matrix, update_plant
from tsdiff_edge.recipes.moment_terms import fit_moments
from tsdiff_edge.recipes.plant_structure import (
    MIN_CYCLES,
    choose_stop_level,
    choose_time_structure,
    count_latent_regimes,
    find_varying_conditions,
)
from tsdiff_edge.settings import Settings
from tsdiff_runtime.bundle.autoregressive import Matrix, PlantMetadata, QuantizedColumn
from tsdiff_runtime.bundle.metadata import REGIME, Channel, ModelMetadata
from tsdiff_runtime.design_matrix import DesignMatrix
from tsdiff_runtime.engines.autoregressive.chains import MAX_STANDARDIZED
from tsdiff_runtime.engines.autoregressive.meters import list_meters
from tsdiff_runtime.engines.autoregressive.moments import MomentTables
from tsdiff_runtime.engines.autoregressive.quantization import Quantizer, quantize_values
from tsdiff_runtime.io.tables.precision import to_float64

SAMPLE_SIZE = 4000  # rows or windows, for the small fits
MAX_TRAJECTORY_VALUES, MAX_TRAJECTORY_BATCHES = 2**15, 200  # that are stored, and that are averaged
SHRINKAGE = 0.1  # of the covariance of the windows' means, towards the identity


def fit_plant_metadata(
    data: Recordings,
    training_mask: np.ndarray,
    real_mask: np.ndarray,
    metadata: ModelMetadata,
    settings: Settings,
) -> PlantRows:
    """Return the quantized training rows, whose `metadata` is the given one with its plant section.

    `real_mask` selects the training rows that are no surrogates. Only they define the sensors' grids.
    """
    timing, window = choose_time_structure(data, metadata, settings), metadata.window
    starts = data.starts(window, training_mask)
    hour_fractions = compute_hour_fractions(data, starts[:: 1 + len(starts) // 2**16], timing.timetable_hours)
    columns = _fit_columns(data, real_mask, metadata, timing.has_batches)
    metadata = replace(
        metadata, plant=PlantMetadata(columns, 1.0, hour_fractions), hop_range=(window, window)
    )
    if any(column.initial_totals for column in columns):  # a total grows until float32 would stall it
        metadata = replace(metadata, schema=replace(metadata.schema, dtype="float64"))
        metadata = update_plant(metadata, columns=_fit_meter_columns(data, real_mask, metadata))
    metadata = update_plant(
        metadata,
        batch_durations=fit_batch_durations(data, metadata) if timing.has_batches else (),
        life_durations=fit_life_durations(data, metadata),
    )
    rows, rng = (
        PlantRows.from_recordings(data, training_mask, metadata),
        np.random.default_rng(settings.training.seed),
    )
    metadata = update_plant(metadata, moments=fit_moments(rows))
    if timing.has_batches:
        metadata = update_plant(metadata, mean_trajectory=_fit_mean_trajectory(data, training_mask, metadata))
    rows = dataclasses.replace(rows, metadata=metadata)
    noise = choose_stop_level(_compute_time_residuals(rows, rng), settings)
    metadata = update_plant(metadata, noise=noise, **_fit_condition_likelihood(rows, rng))
    regime_count = count_latent_regimes(len(rows), metadata, settings)
    metadata = fit_latent_regimes(metadata, add_mirror_images(rows), regime_count, rng)
    return dataclasses.replace(rows, metadata=metadata)


def describe_plant(plant: PlantMetadata) -> str:
    hour_count, sources = len(plant.start_hour_fractions), {axis.source for axis in plant.moments.axes}
    findings = {
        "drawn row by row: " + ", ".join(plant.varying_conditions): plant.varying_conditions,
        "follows the day" + " and the week" * (hour_count > 24): hour_count,
        "follows the season": "season" in sources,
        "follows the course of a batch": plant.batch_durations,
        "follows the time since a fault's onset": "age" in sources,
        f"{len(plant.regime_centres)} latent regimes": plant.regime_centres,
    }
    size = f"{len(plant.columns)} columns, coarse sample at {plant.noise:g} σ"
    return "; ".join([size, *(text for text, is_present in findings.items() if is_present)])


def _fit_columns(
    data: Recordings, mask: np.ndarray, metadata: ModelMetadata, in_batches: bool
) -> tuple[QuantizedColumn, ...]:
    """Return the columns in sampling order."""
    firsts, stops = sample_segments(data, mask, metadata.window)
    rows, schema = concatenate_ranges(firsts, stops), metadata.schema
    follows, columns, quantized = ~np.isin(rows, firsts), [], []

    def add_column(channel: Channel, values: np.ndarray, role: str, class_count: int = 0) -> None:
        if class_count:
            channel = replace(channel, levels=tuple(map(float, range(class_count))))
        rules, values = metadata.rules if role == "channel" else (), to_float64(values)
        columns.append(replace(fit_column(channel, values, follows, rules, in_batches), role=role))
        quantized.append(quantize_values(columns[-1], values))

    if data.regimes is not None:
        add_column(Channel(REGIME), data.regimes[rows].astype(np.float32), "regime", len(schema.regimes))
    for index in find_varying_conditions(data, metadata.window):
        condition, values = schema.conditions[index], data.conditions[rows, index]
        channel = fit_channel_resolution(Channel(condition.name), values, True)
        add_column(channel, values, "condition", len(condition.classes))
    for index, channel in enumerate(schema.channels):
        if len(channel.levels) != 1:
            add_column(channel, data.values[rows, index], "channel")
    return tuple(columns[index] for index in sort_columns(columns, np.transpose(quantized), metadata.rules))


def _fit_meter_columns(
    data: Recordings, mask: np.ndarray, metadata: ModelMetadata
) -> tuple[QuantizedColumn, ...]:
    """Return all the columns, those of meters with their initial totals."""
    rows, quantizer = concatenate_ranges(*sample_segments(data, mask, metadata.window)), Quantizer(metadata)
    design_matrix, columns = DesignMatrix(metadata), list(quantizer.columns)
    for meter in list_meters(metadata, quantizer):
        if meter.column.initial_totals:
            readings, seconds = (
                to_float64(data.values[rows, meter.channel_index]),
                get_local_times(data, rows),
            )
            columns[meter.column_index] = fit_initial_totals(
                meter.column, meter.rule, readings, design_matrix, data.conditions[rows], seconds
            )
    return tuple(columns)


def _fit_mean_trajectory(data: Recordings, mask: np.ndarray, metadata: ModelMetadata) -> Matrix:
    """Return the interquartile mean of the batches, point by point, which a faulty batch does not affect."""
    plant, lengths = metadata.plant, np.diff(data.bounds)
    assert plant is not None
    batches = np.flatnonzero(np.add.reduceat(mask, data.bounds[:-1]) == lengths)
    if len(batches) < MIN_CYCLES or plant.moments.uses_time:  # the location then holds the trajectory
        return ()
    batches = batches[:: 1 + len(batches) // MAX_TRAJECTORY_BATCHES]
    point_count = min(round(np.median(lengths)), MAX_TRAJECTORY_VALUES // len(plant.columns))
    offsets = lengths[batches, None] * (2 * np.arange(point_count) + 1) // (2 * point_count)
    rows = data.bounds[batches, None] + offsets
    covariates = read_covariates(data, rows.ravel(), offsets.ravel() > 0, metadata)
    assert covariates.quantized is not None
    standardized = MomentTables(metadata).evaluate_rows(covariates).standardize(covariates.quantized)
    trajectory = trim_mean(standardized.reshape(*rows.shape, -1), 0.25)
    return round_matrix(trajectory.clip(-MAX_STANDARDIZED, MAX_STANDARDIZED))


def _compute_time_residuals(rows: PlantRows, rng: np.random.Generator) -> np.ndarray:
    """Return the (column,) mean absolute errors of a regression on the time features, standardized."""
    sampled = rng.choice(len(rows), SAMPLE_SIZE)
    features, values = torch.tensor(rows.time_features[sampled]), torch.tensor(rows.standardized[sampled])
    return (values - features @ fit_ridge(features, values, 1e-4)).abs().mean(dim=0).numpy()


def _fit_condition_likelihood(rows: PlantRows, rng: np.random.Generator) -> dict[str, Matrix]:
    """Return the fields of a linear Gaussian model of a window's mean, given its conditions."""
    if not np.ptp(rows.features, axis=0).any():
        return {}
    windows = rows.get_neighbour_rows(
        rng.choice(rows.block_starts, SAMPLE_SIZE), np.arange(rows.metadata.window)
    )
    features, means = (
        torch.tensor(rows.features[windows[:, -1]]),
        torch.tensor(Quantizer(rows.metadata).standardize(rows.quantized[windows]).mean(1)),
    )
    response = fit_ridge(features, means, 1e-3)
    residuals = means - features @ response
    covariance = residuals.T @ residuals / SAMPLE_SIZE
    covariance += SHRINKAGE * (covariance.diagonal().mean() + 1e-3) * torch.eye(len(covariance))
    linear = response @ covariance.inverse()
    return {
        "likelihood_linear": round_matrix(linear.numpy()),
        "likelihood_quadratic": round_matrix((linear @ response.T).numpy()),
    }
