"""Small trained models, built once. Torch is imported only by the fixtures that train."""

import functools
import os
import signal
import sys
from pathlib import Path

import pytest

from plants import train_plant_run
from support import TINY_SETTINGS


@pytest.fixture(scope="session", autouse=True)
def enable_sigint():
    """A shell starts background jobs with Ctrl-C ignored, and the tests that send it would wait for ever."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def cache_onnx_operator_table():
    """The ONNX exporter rebuilds this constant table for every graph, which takes a fifth of its time."""
    if "onnxscript" in sys.modules:
        from onnxscript._framework_apis import torch_2_11

        torch_2_11.get_torchlib_ops = functools.cache(torch_2_11.get_torchlib_ops)


@pytest.fixture
def three_threads():
    """`make test` gives PyTorch one thread, with which training starts no workers."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A barely trained run on the simulator: window 20, six channels, the condition hi."""
    from tsdiff_edge import train

    return train(out=tmp_path_factory.mktemp("run") / "tiny", settings=TINY_SETTINGS, device="cpu")


@pytest.fixture(scope="session")
def bundle(request, tmp_path_factory):
    """`run` exported to one step with an FP16 graph. An install without torch is given its path."""
    if path := os.environ.get("TSDIFF_EDGE_TEST_BUNDLE"):
        return Path(path)
    from tsdiff_export import export

    out = tmp_path_factory.mktemp("bundle") / "tiny.tsdiff"
    return export(request.getfixturevalue("run"), out, steps=1, trt=True, device="cpu")


@pytest.fixture(scope="session")
def cmapss():
    directory = Path(os.environ.get("TSDIFF_EDGE_DATA", "")) / "cmapss"
    if not (directory / "train_FD001.txt").is_file():
        pytest.skip("needs NASA's C-MAPSS files in $TSDIFF_EDGE_DATA/cmapss")
    return directory


@pytest.fixture(scope="session")
def plant_run(tmp_path_factory):
    """A briefly trained run of the plant recipe, on `plants.simulate_plant_table`."""
    return train_plant_run(tmp_path_factory.mktemp("works"))


@pytest.fixture(scope="session")
def plant_bundle(request, tmp_path_factory):
    if path := os.environ.get("TSDIFF_EDGE_TEST_PLANT_BUNDLE"):
        return Path(path)
    from tsdiff_export import export

    out = tmp_path_factory.mktemp("bundle") / "works.tsdiff"
    return export(request.getfixturevalue("plant_run"), out, steps=2, trt=True, device="cpu")
