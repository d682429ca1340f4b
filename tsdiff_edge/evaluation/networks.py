"""The small networks of the discriminators and predictors, and their training loop."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

EPOCHS = 8
PAPER_EPOCHS = 40
BATCH_SIZE = 128
PEAK_LEARNING_RATE = 1e-2
WEIGHT_DECAY = 1.0  # strong, since overlapping windows repeat the same rows many times
AVERAGED_STEPS = 16
WIDTH = 32
PREDICTION_BATCH_SIZE = 512
_RANDOM_STATE_LOCK = threading.Lock()  # torch's default generator is shared by all threads


@dataclass(frozen=True, eq=False)
class LabelledWindows:
    values: np.ndarray  # (window, time, channel), standardised
    targets: np.ndarray  # (window,) class indices, or numbers of order 1
    class_count: int  # 0 for a regression

    def __getitem__(self, selection: np.ndarray) -> "LabelledWindows":
        return LabelledWindows(self.values[selection], self.targets[selection], self.class_count)


class WindowNetwork(nn.Module):
    """Maps (batch, time, channel) to (batch, output), in patches of `stride` rows."""

    min_updates = 120  # small samples get more epochs: an undertrained discriminator passes anything

    def __init__(self, row_count: int, channel_count: int, output_count: int) -> None:
        super().__init__()
        # 4 rows of a 48-row window and 19 of 1,024: short sequences train faster and learn in fewer steps.
        self.stride = math.ceil(math.sqrt(row_count / 3))
        self.head = nn.Linear(2 * WIDTH, output_count)

    def to_patches(self, values: torch.Tensor) -> torch.Tensor:
        """Return (batch, patch, stride × channel). Leading rows that do not fill a patch are dropped."""
        return values[:, values.shape[1] % self.stride :].reshape(
            len(values), -1, self.stride * values.shape[2]
        )

    def apply_head(self, states: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([states.mean(dim=1), states[:, -1]], dim=1))


class Lstm(WindowNetwork):
    def __init__(self, row_count: int, channel_count: int, output_count: int) -> None:
        super().__init__(row_count, channel_count, output_count)
        self.lstm = nn.LSTM(self.stride * channel_count, WIDTH, num_layers=2, batch_first=True)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.apply_head(self.lstm(self.to_patches(values))[0])


class Cnn(WindowNetwork):
    """A strided convolution, then two more of kernel 2 and stride 2, all as matrix products."""

    def __init__(self, row_count: int, channel_count: int, output_count: int) -> None:
        super().__init__(row_count, channel_count, output_count)
        self.stem = nn.Linear(self.stride * channel_count, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(2 * WIDTH, WIDTH) for _ in range(2))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        states = self.stem(self.to_patches(values)).abs()
        for layer in self.layers:
            states = functional.pad(states, (0, 0, states.shape[1] % 2, 0))
            states = functional.silu(layer(states.reshape(len(states), -1, 2 * WIDTH)))
        return self.apply_head(states)


class DiscriminatorCnn(Cnn):
    min_updates = 400


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Run on one thread: more do not help networks this small, and would change the results."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def fit_network(
    network_type: type[WindowNetwork],
    train: LabelledWindows,
    validation: LabelledWindows | None,
    seed: int,
    epochs: int,
) -> WindowNetwork:
    """Return a network trained with a one-cycle schedule: that of the epoch with the lowest validation loss.

    Without `validation` it is that of the last epoch.
    """
    values, targets = torch.from_numpy(train.values), _get_target_tensor(train)
    batch_count = math.ceil(len(values) / BATCH_SIZE)
    epochs = max(epochs, math.ceil(network_type.min_updates / batch_count))
    with _RANDOM_STATE_LOCK, use_one_thread(), torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        network = network_type(values.shape[1], values.shape[2], train.class_count or 1)
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, PEAK_LEARNING_RATE, epochs * batch_count, pct_start=0.2
        )
        averaged = deepcopy(network)
        best, lowest_loss = averaged, math.inf
        for _ in range(epochs):
            for batch in torch.randperm(len(values)).tensor_split(batch_count):
                optimiser.zero_grad()
                _compute_loss(network(values.index_select(0, batch)), targets[batch]).backward()
                optimiser.step()
                schedule.step()
                _update_average(averaged, network)
            if validation is not None:
                loss = float(
                    _compute_loss(_run_network(averaged, validation.values), _get_target_tensor(validation))
                )
                if loss < lowest_loss:
                    best, lowest_loss = deepcopy(averaged), loss
    return best


@torch.no_grad()
def _update_average(averaged: WindowNetwork, network: WindowNetwork) -> None:
    """Update the moving average of the weights, without which epoch selection on few units is noise."""
    for mean, weight in zip(averaged.parameters(), network.parameters(), strict=True):
        mean.lerp_(weight, 1 / AVERAGED_STEPS)


def predict_targets(network: WindowNetwork, values: np.ndarray) -> np.ndarray:
    """Return (window,) class indices or regression values."""
    outputs = compute_outputs(network, values)
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs.argmax(axis=1)


def compute_outputs(network: WindowNetwork, values: np.ndarray) -> np.ndarray:
    """Return (window, class) logits, or (window, 1) regression values."""
    with use_one_thread():
        return _run_network(network, values).numpy()


@torch.no_grad()
def _run_network(network: WindowNetwork, values: np.ndarray) -> torch.Tensor:
    return torch.cat([network(batch) for batch in torch.from_numpy(values).split(PREDICTION_BATCH_SIZE)])


def _get_target_tensor(task: LabelledWindows) -> torch.Tensor:
    return torch.from_numpy(task.targets.astype(np.int64 if task.class_count else np.float32))


def _compute_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if targets.is_floating_point():
        return functional.mse_loss(outputs[:, 0], targets)
    return functional.cross_entropy(outputs, targets)
