"""Worker threads give the results of one thread, reproducibly."""

import threading

import pytest
import torch

from released.models import get_model_directory
from tsdiff_edge.training.run import Run
from tsdiff_edge.training.threads import run_tasks, shard_network, use_worker_threads

CPU = torch.device("cpu")
TIMEOUT_SECONDS = 300

pytestmark = pytest.mark.usefixtures("three_threads")


def test_tasks_run_concurrently_on_one_intra_op_thread_each():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def get_thread_count():
        barrier.wait()
        return torch.get_num_threads()

    with use_worker_threads(CPU):
        assert run_tasks([get_thread_count] * 3) == [1, 1, 1]
    assert torch.get_num_threads() == 3


def test_an_error_in_a_worker_reaches_the_caller():
    with use_worker_threads(CPU), pytest.raises(ZeroDivisionError):
        run_tasks([lambda: 1, lambda: 1 / 0])


def test_workers_inherit_the_gradient_and_autocast_modes():
    weight = torch.ones(2, 2, requires_grad=True)
    with use_worker_threads(CPU), torch.no_grad(), torch.autocast("cpu"):
        _, product = run_tasks([lambda: weight @ weight] * 2)
    assert product.dtype == torch.bfloat16
    assert not product.requires_grad


@pytest.mark.parametrize(("batch_size", "angle_count"), [(7, 7), (7, 1), (2, 2)])
def test_a_sharded_network_has_the_same_output_and_gradients(batch_size, angle_count):
    teacher = Run.load(get_model_directory(2, "mixture") / "run").build_teacher()
    network, generator = teacher.denoiser, torch.Generator().manual_seed(0)
    x = torch.randn(batch_size, *teacher.metadata.window_shape, generator=generator, requires_grad=True)
    angle = torch.rand(angle_count, generator=generator)
    condition = torch.randn(batch_size, network.embed_condition[0].in_features, generator=generator)

    def compute_output_and_gradients(forward):
        output = forward(forward(x, angle, condition, None), angle, condition, None)
        return output, *torch.autograd.grad(output.square().sum(), [x, *network.parameters()])

    expected = compute_output_and_gradients(network)
    with use_worker_threads(CPU):
        torch.testing.assert_close(compute_output_and_gradients(shard_network(network)), expected)
