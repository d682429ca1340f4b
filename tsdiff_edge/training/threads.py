"""Task parallelism on the CPU, in place of PyTorch's intra-op threads.

The networks' operators are so short that intra-op threads spend much of their time at OpenMP barriers, and
spin there whenever another process holds a core. A worker thread runs a whole task, and blocks when idle.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tsdiff_edge.models.diffusion import Network

MAX_WORKERS = 4  # each holds the GIL between operators. Further cores become the workers' intra-op threads

Result = TypeVar("Result")

# The executor and the worker count. Worker threads see the default, so tasks that they start run serially.
_workers: ContextVar[tuple[ThreadPoolExecutor | None, int]] = ContextVar("workers", default=(None, 1))


@contextmanager
def use_worker_threads(device: torch.device) -> Iterator[None]:
    """Give PyTorch's threads to `run_tasks` and `shard_network` in the block, if `device` is the CPU."""
    thread_count = torch.get_num_threads()
    worker_count = min(thread_count, MAX_WORKERS)
    if worker_count == 1 or device != torch.device("cpu"):
        yield
        return
    limit_threads = partial(torch.set_num_threads, thread_count // worker_count)
    limit_threads()
    executor = ThreadPoolExecutor(worker_count, initializer=limit_threads)
    token = _workers.set((executor, worker_count))
    try:
        yield
    finally:
        _workers.reset(token)
        executor.shutdown()
        torch.set_num_threads(thread_count)


def run_tasks(tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """Return the results in order, or raise the first task's error once all have ended.

    The first task runs on the calling thread. The others inherit its gradient mode and its autocast mode.
    """
    executor, _ = _workers.get()
    if executor is None or len(tasks) < 2:
        return [task() for task in tasks]
    has_gradients, has_autocast = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    def run_task(task: Callable[[], Result]) -> Result:
        with torch.set_grad_enabled(has_gradients), torch.autocast("cpu", enabled=has_autocast):
            return task()

    futures = [executor.submit(run_task, task) for task in tasks[1:]]
    try:
        first_result = tasks[0]()
    finally:
        wait(futures)
    return [first_result, *(future.result() for future in futures)]


def map_in_partitions(function: Callable[[Any], object], items: Sequence[Any]) -> None:
    """Call `function` on every item, with the items dealt to the workers in turn."""
    _, worker_count = _workers.get()

    def run_partition(offset: int) -> None:
        for item in items[offset::worker_count]:
            function(item)

    run_tasks([partial(run_partition, offset) for offset in range(worker_count)])


def shard_network(network: nn.Module) -> Network:
    """Return a wrapper in which every worker runs `network`, forward and backward, on a slice of the batch.

    The result equals that of `network` up to rounding. `network` must draw no random numbers, and of its
    inputs only the first receives a gradient. An input of length 1 is shared by the whole batch.
    """
    parameters = list(network.parameters())

    def run_network(x: Tensor, *other_inputs: Tensor | None) -> Tensor:
        shard_count = min(_workers.get()[1], len(x))
        if shard_count < 2:
            return network(x, *other_inputs)
        columns = [
            [tensor] * shard_count if tensor is None or len(tensor) == 1 else tensor.tensor_split(shard_count)
            for tensor in (x.detach(), *other_inputs)
        ]
        shards = list(zip(*columns, strict=True))
        if torch.is_grad_enabled():
            return _ShardedCall.apply(network, shards, x, *parameters)
        return torch.cat(run_tasks([partial(network, *shard) for shard in shards]))

    return run_network


class _ShardedCall(torch.autograd.Function):
    """One autograd node that holds a separate graph for each shard, which its worker differentiates."""

    @staticmethod
    def forward(ctx: Any, network: nn.Module, shards: list[Any], x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.inputs = [shard[0].requires_grad_(x.requires_grad) for shard in shards]
        ctx.parameters = parameters
        with torch.enable_grad():
            ctx.outputs = run_tasks([partial(network, *shard) for shard in shards])
        return torch.cat(ctx.outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        def differentiate_shard(x: Tensor, output: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
            return torch.autograd.grad(
                output, [*ctx.parameters, *[x] * x.requires_grad], gradient, materialize_grads=True
            )

        shards = zip(ctx.inputs, ctx.outputs, output_gradients[0].tensor_split(len(ctx.inputs)), strict=True)
        first, *others = gradients = run_tasks([partial(differentiate_shard, *shard) for shard in shards])
        count = len(ctx.parameters)
        totals = first[:count]
        for other in others:  # in a fixed order, so that the sum is reproducible
            totals = torch._foreach_add(totals, other[:count])
        input_gradient = torch.cat([shard[count] for shard in gradients]) if len(first) > count else None
        return None, None, input_gradient, *totals
