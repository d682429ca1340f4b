"""Fine-tune a student on real windows, by the energy distance between their signal features.

Regression on the teacher's trajectories blurs whatever the student cannot locate exactly, which reduces the
amplitude of impacts. The energy distance has a repulsive term, so it matches distributions, not means.
"""

import math

import numpy as np
import torch
from torch import Tensor

from tsdiff_edge.batches.batch import Batch
from tsdiff_edge.batches.windows import WindowSource
from tsdiff_edge.estimators.statistics import compute_band_powers, compute_kurtosis_and_skew
from tsdiff_edge.models.embeddings import embed_phases
from tsdiff_edge.training.budget import Budget
from tsdiff_edge.training.optimizer import ScheduledOptimizer
from tsdiff_edge.training.run import Run
from tsdiff_edge.training.threads import shard_network
from tsdiff_edge.transforms.base import Stages
from tsdiff_export.discriminator import PatchDiscriminator
from tsdiff_export.student import Student
from tsdiff_runtime.inputs import InputEncoder
from tsdiff_runtime.progress import track_phase, track_progress

MAX_POOL_VALUES, MAX_POOL_WINDOWS, POOL_BATCH_SIZE = 2**24, 16_384, 128
GENERATED_PER_GROUP, REAL_PER_GROUP = 8, 32  # a group's windows have one cluster and similar conditions
CROP_MARGIN_DIVISOR = 8  # a window of two shaft revolutions holds about this many impacts
BAND_COUNT = 32
ENVELOPE_BINS = 128
ENVELOPE_FLOOR = 0.5  # in RMS. The gradient of the log of an envelope near 0 would dominate all others
QUANTILE_COUNT = 12
# In the order of `compute_signal_features`. Kurtosis, the spectrum and the impacts' period weigh most.
FEATURE_WEIGHTS = (1.5, 3.0, 4.0, 3.0, 3.0, 1.0, 1.0, 3.0)
# Added to a feature set's standard deviation. A student cannot hold its RMS within a steady machine's 2%,
# and optimising for that would degrade the spectrum.
DEVIATION_FLOORS = (0.1, *[1e-3] * 7)
LEARNING_RATE_FACTOR = 0.6
DISCRIMINATOR_LEARNING_RATE, ADVERSARIAL_WEIGHT = 1e-3, 0.15
EPSILON = 1e-6


def compute_signal_features(values: Tensor, latent: Tensor, phases: Tensor | None = None) -> list[Tensor]:
    """Return (window, feature) sets for (window, time, channel) `values`, their latents and impact phases."""
    series = (values - values.mean(dim=1, keepdim=True)).mT
    row_count = series.shape[2]
    rms = (series.square().mean(dim=2, keepdim=True) + EPSILON).sqrt()
    series = series / rms
    band_powers = compute_band_powers(series, min(BAND_COUNT, row_count // 2))
    envelope = _compute_magnitude(torch.fft.ifft(2 * torch.fft.rfft(series), row_count))
    kurtosis, skew = compute_kurtosis_and_skew(series)
    feature_sets = [
        rms.log(),
        torch.cat([(kurtosis + EPSILON).log(), skew], dim=2),
        (band_powers + EPSILON).log() + 2 * rms.log(),
        *compute_envelope_periodicity(envelope),
        (_select_order_statistics(envelope) + ENVELOPE_FLOOR).log(),
        _select_order_statistics(latent.mT).asinh(),
    ]
    if phases is not None:  # no other feature keeps the impacts at the requested phase
        centred = envelope - envelope.mean(dim=2, keepdim=True)
        feature_sets.append(centred @ embed_phases(phases, row_count).mT / row_count)
    return [features.flatten(1) for features in feature_sets]


def compute_envelope_periodicity(envelope: Tensor) -> tuple[Tensor, Tensor]:
    """Return the low spectrum of (..., time) envelopes, and their autocovariance up to half the window.

    The spectrum's bins are too coarse to determine the impact period. At a lag of n periods, an error in
    the period is n times as large.
    """
    row_count = envelope.shape[-1]
    centred = envelope - envelope.mean(dim=-1, keepdim=True)
    padded_spectrum = torch.fft.rfft(centred, 2 * row_count)[..., : 2 * ENVELOPE_BINS + 1]
    magnitudes = _compute_magnitude(padded_spectrum) / row_count
    covariance = torch.fft.irfft(magnitudes.square(), norm="forward") / 2
    return magnitudes[..., 2::2], covariance[..., : covariance.shape[-1] // 4 + 1]


def _compute_magnitude(values: Tensor) -> Tensor:
    return (torch.view_as_real(values).square().sum(dim=-1) + EPSILON).sqrt()


def _select_order_statistics(series: Tensor) -> Tensor:
    """Return sorted values along the last axis, at ranks that are log-spaced from both extremes."""
    row_count = series.shape[2]
    low_ranks = torch.logspace(0, math.log10(row_count / 2), QUANTILE_COUNT).long() - 1
    ranks = torch.cat([low_ranks, row_count - 1 - low_ranks]).numpy()
    order = np.argsort(series.detach().cpu().numpy(), axis=2)[..., ranks]  # NumPy sorts several times faster
    return series.gather(2, torch.from_numpy(order).to(series.device))


def compute_feature_scales(real: Tensor, clusters: Tensor, floor: float) -> Tensor:
    """Return (group, 1, feature) scales of (group, window, feature) samples: the cluster's median σ.

    A deviation per group would give the most weight to the groups with the fewest impacts.
    """
    deviation = real.std(dim=1, keepdim=True)
    for cluster in clusters.unique():
        deviation[clusters == cluster] = deviation[clusters == cluster].median(dim=0).values
    return (deviation + 0.3 * deviation.mean(dim=2, keepdim=True) + floor) * math.sqrt(real.shape[2])


def compute_energy_distance(generated: Tensor, real: Tensor) -> Tensor:
    """Return the energy distance of (group, window, feature) samples, without the real-to-real term."""
    count = generated.shape[1]
    return 2 * _compute_mean_distance(generated, real) - _compute_mean_distance(
        generated, generated
    ) * count / (count - 1)


def _compute_mean_distance(first: Tensor, second: Tensor) -> Tensor:
    return ((first[:, :, None] - second[:, None]).square().sum(dim=3) + EPSILON).sqrt().mean()


def match_distribution(student: Student, run: Run, seconds: float | None) -> None:
    """Train `student` in place. `seconds`, if given, replaces `distillation.matching_updates`."""
    settings, model, device = run.settings.distillation, student.model, student.model.device
    # Without random cropping, a student locks its impacts to the window's ends.
    student.crop_margin = 0 if run.metadata.schema.regimes else run.metadata.window // CROP_MARGIN_DIVISOR
    with track_phase("Computing the features of real windows"):
        pool, pool_values, pool_features = _build_real_pool(run, model.stages)
    group_count = max(1, settings.batch // GENERATED_PER_GROUP)
    discriminator = PatchDiscriminator(pool_values.shape[2], pool.condition.shape[1]).to(device)
    discriminator_optimizer = torch.optim.Adam(
        discriminator.parameters(), DISCRIMINATOR_LEARNING_RATE, betas=(0.5, 0.99), fused=True
    )
    learning_rate = settings.learning_rate * LEARNING_RATE_FACTOR
    optimizer = ScheduledOptimizer(model.denoiser.parameters(), learning_rate, "distillation")
    classes, clusters = _index_classes_and_clusters(run, pool.condition[::REAL_PER_GROUP])
    # Sampling by the square root of frequency keeps a small class or a rare stage of wear from being ignored.
    group_weights = (classes.bincount()[classes] * clusters.bincount()[clusters]).float().rsqrt()
    pool_features = [features.unflatten(0, (-1, REAL_PER_GROUP)) for features in pool_features]
    scales = [
        compute_feature_scales(features, clusters, floor)
        for features, floor in zip(pool_features, DEVIATION_FLOORS, strict=False)
    ]
    weights = torch.tensor(FEATURE_WEIGHTS[: len(pool_features)], device=device)
    budget, network = Budget(settings.matching_updates, seconds), shard_network(model.denoiser)
    with track_progress("Matching real windows") as report_progress:
        while budget.fraction_used < 1:
            groups = torch.multinomial(group_weights, group_count, replacement=True)
            members = torch.randperm(REAL_PER_GROUP, device=device)[:GENERATED_PER_GROUP]
            indices = (REAL_PER_GROUP * groups[:, None] + members).flatten()
            batch = pool.select(indices)
            conditioning = model.build_conditioning(
                batch.with_values(torch.randn_like(batch.values)), network
            )
            latent = student.generate_state(conditioning)
            values = model.decode_state(latent, conditioning)

            discriminator_optimizer.zero_grad()
            real_scores = discriminator(pool_values[indices], batch.values, batch.condition)
            generated_scores = discriminator(values.detach(), latent.detach(), batch.condition)
            torch.cat([1 - real_scores, 1 + generated_scores]).relu().mean().backward()  # hinge loss
            discriminator_optimizer.step()

            feature_sets = compute_signal_features(values, latent, batch.time_features)
            distances = [
                compute_energy_distance(
                    generated.unflatten(0, (group_count, -1)) / scale[groups], real[groups] / scale[groups]
                )
                for generated, real, scale in zip(feature_sets, pool_features, scales, strict=True)
            ]
            distance = (torch.stack(distances) * weights).sum() / weights.sum()
            discriminator.requires_grad_(False)  # the gradients of its weights would be discarded
            adversarial_score = discriminator(values, latent, batch.condition).mean()
            optimizer.step_with_budget(distance - ADVERSARIAL_WEIGHT * adversarial_score, budget)
            discriminator.requires_grad_(True)
            report_progress(budget.fraction_used, f"distance {distance.item():.3f}")


def _index_classes_and_clusters(run: Run, condition: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of every row's combination of classes, and of its (classes, cluster) pair."""
    encoder = InputEncoder(run.metadata)
    discrete = condition.clone()
    discrete[:, encoder.continuous_columns] = 0
    classes = discrete[:, : encoder.feature_count]
    return classes.unique(dim=0, return_inverse=True)[1], discrete.unique(dim=0, return_inverse=True)[1]


@torch.no_grad()
def _build_real_pool(run: Run, stages: Stages) -> tuple[Batch, Tensor, list[Tensor]]:
    """Return training windows as latents, scaled values and feature sets, sorted by their conditions."""
    seed = run.settings.training.seed
    source, rng = WindowSource(run.data, run.metadata, stages, seed), np.random.default_rng(seed)
    count = min(MAX_POOL_WINDOWS, MAX_POOL_VALUES // math.prod(run.metadata.window_shape))
    starts = run.data.starts(run.metadata.window, run.training_mask)
    pool = Batch.concatenate(
        [
            source.read_latent(rng.choice(starts, POOL_BATCH_SIZE))
            for _ in range(max(1, count // POOL_BATCH_SIZE))
        ]
    )
    order = np.lexsort(pool.condition.cpu().numpy().T)  # the last columns, the cluster, are the primary key
    batches = [pool.select(indices) for indices in torch.from_numpy(order).split(POOL_BATCH_SIZE)]
    scaled = [stages.to_scaled(batch) for batch in batches]
    features = [
        compute_signal_features(values, batch.values, batch.time_features)
        for values, batch in zip(scaled, batches, strict=True)
    ]
    return Batch.concatenate(batches), torch.cat(scaled), list(map(torch.cat, zip(*features, strict=True)))
