"""One network in training, with its optimizer and the exponential moving average (EMA) of its weights."""

import copy

import numpy as np
import torch
from torch import nn

from tsdiff_edge.devices import seed_torch
from tsdiff_edge.models.diffusion import Network
from tsdiff_edge.recipes.base import DENOISER, Objective
from tsdiff_edge.training.budget import Budget
from tsdiff_edge.training.optimizer import ScheduledOptimizer
from tsdiff_edge.training.process_group import ProcessGroup
from tsdiff_edge.training.run import Run
from tsdiff_edge.training.threads import shard_network

MAX_STALE_VALIDATIONS = 3  # without a lower validation loss, after which the learning rate decays early
EARLY_DECAY_FRACTION = 0.5  # that decay's length, as a fraction of the updates before it


class Learner:
    def __init__(self, objective: Objective, run: Run, device: torch.device, group: ProcessGroup) -> None:
        self.objective, self._run, self._device, self._group = objective, run, device, group
        network, criterion = objective.network.train(), objective.criterion or nn.Module()
        self._average = copy.deepcopy(network).eval()
        self._state = nn.ModuleDict({"network": network, "average": self._average, "loss": criterion})
        self._weights, self._average_weights = list(network.parameters()), list(self._average.parameters())
        self._is_denoiser = objective.name == DENOISER
        self._forward: Network = network
        self._average_forward: Network = self._average
        if self._is_denoiser and group.size == 1:
            self._forward, self._average_forward = shard_network(network), shard_network(self._average)
        elif not objective.averages_gradients:
            self._forward = group.parallelize_network(network)
        self._key_prefix = "" if self._is_denoiser else f"{objective.name}_"
        self._optimizer = ScheduledOptimizer(
            [*self._weights, *criterion.parameters()],
            objective.learning_rate,
            "training" if self._is_denoiser else objective.name,
            objective.weight_decay,
            group.reduce_mean if objective.averages_gradients else None,
            objective.muon_parameters,
        )
        self.recent_losses: list[float] = []  # since the last validation
        if run.progress.updates:
            self._restore_state()

    def get_schedule_fraction(self, budget: Budget) -> float:
        """Return the position in the learning-rate schedule, from 0 to 1."""
        if (early_stop := self._run.progress.early_stops.get(self.objective.name)) is None:
            return budget.fraction_used
        update, fraction = early_stop
        accelerated = fraction + (1 - fraction) * (budget.completed_count - update) / (
            EARLY_DECAY_FRACTION * update
        )
        return min(1, max(budget.fraction_used, accelerated))

    def run_update(self, budget: Budget) -> None:
        # Seeded by the update's index, so that a resumed run equals an uninterrupted one.
        stream = [self._group.rank, len(self._key_prefix)] if self.objective.averages_gradients else []
        rng = np.random.default_rng([self._run.settings.training.seed, budget.completed_count, *stream])
        if self.objective.uses_global_rng:
            seed_torch(int(rng.integers(2**63)), self._device)
        loss, logged_loss = self.objective.compute_loss(self._forward, rng)
        self._optimizer.step(loss, self.get_schedule_fraction(budget), budget.completed_count)
        decay = min(
            self._run.settings.training.ema, (budget.completed_count + 1) / (budget.completed_count + 10)
        )
        with torch.no_grad():
            torch._foreach_lerp_(self._average_weights, self._weights, 1 - decay)  # type: ignore[arg-type]
        self.recent_losses.append(logged_loss.item())

    def run_validation(self, budget: Budget, previous_losses: list[float]) -> float | None:
        """Return the EMA's validation loss, if any. The EMA becomes the teacher unless it overfits."""
        objective, progress, loss = self.objective, self._run.progress, None
        if objective.compute_validation_loss is not None:
            seed_torch(0, self._device)  # the same noise every time, so that the losses are comparable
            with torch.no_grad():
                local_loss = objective.compute_validation_loss(self._average_forward)
            (loss,) = self._group.reduce_max(local_loss.item())
            stale_count = len(previous_losses) - np.argmin([*previous_losses, loss])
            if objective.stops_early and stale_count >= MAX_STALE_VALIDATIONS:
                progress.early_stops.setdefault(
                    objective.name, (budget.completed_count, budget.fraction_used)
                )
        if loss is None or loss <= objective.compute_loss_limit(min(previous_losses, default=np.inf)):
            self._run.store_tensors(f"teacher.{objective.name}", self._average.state_dict())
            if self._is_denoiser:
                progress.teacher_update = budget.completed_count
        self.recent_losses = []
        return loss

    def store_state(self) -> None:
        self._run.store_tensors(f"{self._key_prefix}state", self._state.state_dict())
        for name, optimizer in self._optimizer.optimizers.items():
            for index, moments in optimizer.state_dict()["state"].items():
                self._run.store_tensors(f"{self._key_prefix}{name}.{index}", moments)

    def _restore_state(self) -> None:
        self._state.load_state_dict(self._run.get_tensors(f"{self._key_prefix}state"))
        for name, optimizer in self._optimizer.optimizers.items():
            state = optimizer.state_dict()
            state["state"] = {
                index: moments
                for index in state["param_groups"][0]["params"]
                if (moments := self._run.get_tensors(f"{self._key_prefix}{name}.{index}"))
            }
            optimizer.load_state_dict(state)
