"""The training loop, with validation and checkpoints."""

import time
from functools import partial

import numpy as np
import torch

from tsdiff_edge.recipes.base import DENOISER
from tsdiff_edge.training.budget import Budget
from tsdiff_edge.training.learner import Learner
from tsdiff_edge.training.process_group import ProcessGroup
from tsdiff_edge.training.run import LossRow, Run
from tsdiff_edge.training.signals import defer_signals
from tsdiff_edge.training.threads import run_tasks
from tsdiff_runtime.progress import log, track_progress

CHECKPOINT_SECONDS = 20  # the most unsaved work, including the update that is about to start
VALIDATION_COUNT = 20  # per run


class Trainer:
    """Trains the objectives of the recipe of `run`, from its checkpoint or its initial teacher."""

    def __init__(self, run: Run, device: torch.device, group: ProcessGroup, force: bool = False) -> None:
        self._run, self._group, self._force = run, group, force
        objectives = run.recipe.build_objectives(run, run.build_teacher().to(device), group.size)
        assert sum(objective.uses_global_rng for objective in objectives) <= 1  # they train concurrently
        self._learners = [Learner(objective, run, device, group) for objective in objectives]
        settings = run.settings.training
        seconds = None if settings.minutes is None else settings.minutes * 60
        self._budget = Budget(settings.updates, seconds, run.progress.updates, run.progress.seconds)

    def train(self, unsaved_since: float) -> None:
        """`unsaved_since` is the `time.monotonic()` after which a crash would lose the work."""
        budget, update_seconds = self._budget, 0.0
        validation_index = int(budget.fraction_used * VALIDATION_COUNT)
        active = [
            learner
            for learner in self._learners
            if learner.objective.name not in self._run.progress.early_stops
            or learner.get_schedule_fraction(budget) < 1
        ]
        with defer_signals() as signals, track_progress("Training") as report_progress:
            while active:  # so a run always ends with a validation
                start_time = time.monotonic()
                # All processes must stop, save and schedule the learning rate by the same elapsed time.
                is_interrupted, unsaved_seconds, budget.synchronized_seconds = self._group.reduce_max(
                    len(signals), start_time - unsaved_since + update_seconds, budget.local_seconds
                )
                if is_interrupted or unsaved_seconds > CHECKPOINT_SECONDS:
                    self._save_checkpoint(finished=False)
                    unsaved_since = start_time = time.monotonic()
                if is_interrupted:
                    log.warning(f"Stopped. Continue with: {self._run.resume_command}")
                    break
                run_tasks([partial(learner.run_update, budget) for learner in active])
                budget.completed_count += 1
                fractions = {learner: learner.get_schedule_fraction(budget) for learner in active}
                report_progress(min(fractions.values()), f"loss {np.mean(active[0].recent_losses[-50:]):.4f}")
                unfinished = [learner for learner, fraction in fractions.items() if fraction < 1]
                due_index = int(budget.fraction_used * VALIDATION_COUNT)
                if due_index > validation_index or unfinished != active:
                    self._run_validation(active)
                    validation_index, active = due_index, unfinished
                update_seconds = time.monotonic() - start_time
            else:
                self._save_checkpoint(finished=True)
        if not self._run.progress.finished:  # another process received the signal, or its handler ignored it
            raise KeyboardInterrupt

    def _run_validation(self, active: list[Learner]) -> None:
        rows, criterion = self._run.progress.log, self._learners[0].objective.criterion
        mmd_weight = 0.0 if criterion is None else criterion.mmd_weight.item()
        new_row = LossRow(self._budget.completed_count, self._budget.elapsed_seconds, None, None, mmd_weight)
        for learner in active:
            training_field, validation_field = _get_loss_fields(learner.objective.name)
            previous_losses = [loss for row in rows if (loss := getattr(row, validation_field)) is not None]
            setattr(new_row, training_field, float(np.mean(learner.recent_losses)))
            setattr(new_row, validation_field, learner.run_validation(self._budget, previous_losses))
        rows.append(new_row)

    def _save_checkpoint(self, finished: bool) -> None:
        for learner in self._learners:
            learner.store_state()
        progress = self._run.progress
        progress.updates, progress.seconds = self._budget.completed_count, self._budget.elapsed_seconds
        progress.finished = finished
        with self._group.synchronize_exit():
            if self._group.is_leader:
                self._run.save(self._force)


def _get_loss_fields(network_name: str) -> tuple[str, str]:
    """Return the `LossRow` fields of a network's training loss and validation loss."""
    if network_name == DENOISER:
        return "training_loss", "validation_loss"
    return f"{network_name}_loss", f"{network_name}_validation_loss"
