"""Distillation: regress every step of a student on the teacher's deterministic trajectories."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tsdiff_edge.batches.batch import Batch
from tsdiff_edge.models.diffusion import DiffusionModel
from tsdiff_edge.recipes.base import DISTRIBUTION_MATCHING, NARROW_FIRST
from tsdiff_edge.training.budget import Budget
from tsdiff_edge.training.optimizer import ScheduledOptimizer
from tsdiff_edge.training.run import Run
from tsdiff_edge.training.teacher import get_reference_sampling
from tsdiff_edge.training.threads import shard_network
from tsdiff_export.distribution_matching import match_distribution
from tsdiff_export.student import Student
from tsdiff_runtime.backends.base import count_windows_within
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.progress import track_progress

MAX_CACHED_VALUES = 2**28  # 1 GiB of float32
# Fractions of a time limit.
SAMPLING_FRACTION = 0.4
PROGRESSIVE_SAMPLING_FRACTION, FIRST_STUDENT_FRACTION, LATER_STUDENT_FRACTION = 0.3, 0.45, 0.1
# A narrow student suffices if the teacher changes at most MAX_CHANGED_FRACTION of the windows by more than
# MIN_CHANGE_RMS; the noise has RMS 1. The fraction is small, because a rare fault may be all that it adds.
MAX_CHANGED_FRACTION, MIN_CHANGE_RMS = 0.002, 0.15
NARROW_RATE_FACTOR = 3  # on the learning rate, since a narrow student starts from random weights
MAX_HELD_OUT, HELD_OUT_DIVISOR = 256, 4  # trajectories on which progressive distillation measures a student
MAX_RELATIVE_ERROR = 0.2  # of the stop level. A student within it may be followed by one of fewer steps


@dataclass(frozen=True)
class Trajectories:
    states: Tensor  # (step + 1, trajectory, *sampler_shape), from the noise to the final state
    inputs: Batch  # its `values` are empty, since `states[0]` holds the noise

    def __len__(self) -> int:
        return self.states.shape[1]

    def select_inputs(self, indices: Tensor) -> Batch:
        return _cast_batch(self.inputs.select(indices), torch.float32)

    def is_near_identity(self) -> bool:
        changes = (self.states[-1] - self.states[0]).square().mean(dim=(1, 2)).sqrt()
        return bool((changes > MIN_CHANGE_RMS).float().mean() <= MAX_CHANGED_FRACTION)


def distil_student(
    run: Run, teacher: DiffusionModel, steps: int, seconds: float | None, allows_narrow: bool
) -> Student:
    """Return one student. `seconds`, if given, replaces the settings' numbers of pairs and updates."""
    method = run.record.distillation.method
    if seconds and method == DISTRIBUTION_MATCHING:
        seconds /= 2  # matching takes the other half
    trajectories = sample_trajectories(run, teacher, steps, seconds and seconds * SAMPLING_FRACTION)
    is_narrow = allows_narrow and method == NARROW_FIRST and trajectories.is_near_identity()
    student = Student(teacher, steps, is_narrow)
    # A narrow student leaves time for a full-size one, in case it is not good enough.
    fit_student(student, trajectories, seconds and seconds * (1 - SAMPLING_FRACTION) / (1 + is_narrow))
    if method == DISTRIBUTION_MATCHING:
        match_distribution(student, run, seconds)
    return student


def distil_progressively(
    run: Run, teacher: DiffusionModel, step_counts: tuple[int, ...], seconds: float | None
) -> Iterator[Student]:
    """Yield students of decreasing `step_counts`, each initialised from the last, while they stay accurate.

    The first is yielded however large its error is.
    """
    teacher.set_mixed_precision(True)
    sampling_seconds = seconds and seconds * PROGRESSIVE_SAMPLING_FRACTION
    trajectories = sample_trajectories(run, teacher, step_counts[0], sampling_seconds, HELD_OUT_DIVISOR)
    teacher.set_mixed_precision(False)
    held_out_count, source = min(MAX_HELD_OUT, len(trajectories) // HELD_OUT_DIVISOR), teacher
    for steps in step_counts:
        student = Student(source, steps)
        # The first takes most of the time, since it is usually also the last.
        fraction = FIRST_STUDENT_FRACTION if source is teacher else LATER_STUDENT_FRACTION
        fit_student(student, trajectories, seconds and seconds * fraction, held_out_count)
        is_accurate = (
            _measure_error(student, trajectories, held_out_count) <= MAX_RELATIVE_ERROR * teacher.stop_level
        )
        if is_accurate or source is teacher:
            yield copy.deepcopy(student)  # the caller moves it to the CPU
        if not is_accurate:
            return
        source = student.model


def fit_student(
    student: Student, trajectories: Trajectories, seconds: float | None, held_out_count: int = 0
) -> None:
    """Train `student` on all but the first `held_out_count` trajectories."""
    model, settings = student.model, student.model.settings.distillation
    learning_rate = settings.learning_rate * NARROW_RATE_FACTOR**student.is_narrow
    optimizer = ScheduledOptimizer(
        model.denoiser.parameters(),
        learning_rate,
        "distillation",
        muon_parameters=model.get_muon_parameters(),
    )
    budget, stride = Budget(settings.updates, seconds), (len(trajectories.states) - 1) // student.steps
    network = shard_network(model.denoiser)
    model.set_mixed_precision(True)
    with track_progress(f"Distilling a {student.name}") as report_progress:
        while budget.fraction_used < 1:
            indices = torch.randint(held_out_count, len(trajectories), (settings.batch,), device=model.device)
            step = model.select_training_steps(budget.completed_count, settings.batch, student.steps)
            state, target = (
                trajectories.states[(step + offset) * stride, indices].float() for offset in (0, 1)
            )
            conditioning = model.build_conditioning(trajectories.select_inputs(indices), network)
            loss = model.compute_distillation_loss(
                student.take_step(state, step, conditioning), target, conditioning
            )
            optimizer.step_with_budget(loss, budget)
            report_progress(budget.fraction_used, f"loss {loss.item():.4g}")
    model.set_mixed_precision(False)


@torch.no_grad()
def sample_trajectories(
    run: Run, teacher: DiffusionModel, steps: int, seconds: float | None, min_batch_size: int = 1
) -> Trajectories:
    """Return the teacher's states at the boundaries of `steps` equal steps, for training conditions."""
    sampling, dtype = get_reference_sampling(teacher), teacher.trajectory_dtype
    draw_batch = run.recipe.create_noise_source(run, teacher.device)
    rng, network = np.random.default_rng(run.settings.training.seed), shard_network(teacher.denoiser)
    batch_size = max(
        count_windows_within(teacher.batch_values[teacher.device.type], run.metadata), min_batch_size
    )
    budget = Budget(math.ceil(run.settings.distillation.pairs / batch_size), seconds)
    states, inputs, cached_fraction = [], [], 0.0
    with track_progress("Sampling the teacher") as report_progress:
        while max(budget.fraction_used, cached_fraction) < 1:
            batch = draw_batch(rng, batch_size)
            trajectory = [
                batch.values,
                *teacher.iter_solver_states(teacher.build_conditioning(batch, network), sampling),
            ]
            states.append(torch.stack(trajectory[:: sampling.steps // steps]).to(dtype))
            if not states[-1].isfinite().all():
                raise TsdiffError(
                    f"The teacher in {run.path} generates values that are not finite. Train it again."
                )
            inputs.append(_cast_batch(batch.with_values(batch.values.new_empty(batch_size, 0)), dtype))
            budget.completed_count += 1
            batch_values = sum(tensor.numel() for tensor in (states[-1], *inputs[-1]) if tensor is not None)
            cached_fraction = budget.completed_count / max(1, MAX_CACHED_VALUES // batch_values)
            report_progress(max(budget.fraction_used, cached_fraction), "")
    return Trajectories(torch.cat(states, dim=1), Batch.concatenate(inputs))


@torch.no_grad()
def _measure_error(student: Student, trajectories: Trajectories, count: int) -> float:
    """Return the mean RMS error against the teacher's scaled values, on the first `count` trajectories."""
    noise, final_state = trajectories.states[[0, -1], :count].float()
    batch = trajectories.select_inputs(torch.arange(count, device=noise.device)).with_values(noise)
    expected = student.model.decode_state(final_state, student.model.build_conditioning(batch))
    return float((student.generate_scaled(batch) - expected).square().mean(dim=(1, 2)).sqrt().mean())


def _cast_batch(batch: Batch, dtype: torch.dtype) -> Batch:
    return Batch._make(None if tensor is None else tensor.to(dtype) for tensor in batch)
