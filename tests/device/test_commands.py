"""build, doctor and bench, on a simulated Jetson and on a machine with no GPU."""

import json
import os
import platform
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from support import assert_refused, run_cli
from tsdiff_edge.cli import build_app
from tsdiff_runtime import TsdiffError
from tsdiff_runtime.backends import open_backend
from tsdiff_runtime.backends.cpu import CpuBackend
from tsdiff_runtime.device import board, requirements

SHORT_BENCH = ("--seconds", "0.01")


def invoke_cli(*arguments):
    return CliRunner().invoke(build_app(), [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture
def jetson(tmp_path, monkeypatch):
    """The files and programs that identify a JetPack 6.2 board."""
    (tmp_path / "release").write_text("# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic\n")
    (tmp_path / "model").write_text("NVIDIA Jetson Orin Nano Developer Kit\0")
    for program, output in {
        "nvpmodel": r"NV Power Mode: 15W\n0",
        "dpkg-query": r"nvidia-jetpack\t6.2+b77",
    }.items():
        (tmp_path / program).write_text(f"#!/bin/sh\nprintf '{output}\\n'\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(board, "TEGRA_RELEASE", tmp_path / "release")
    monkeypatch.setattr(board, "BOARD_MODEL", tmp_path / "model")
    monkeypatch.setattr(requirements, "SYSTEM_LIBRARIES", tmp_path)
    return tmp_path


def test_build_reports_the_engine(fake_trt, bundle):
    first, second, forced = (
        json.loads(invoke_cli("build", bundle, "--json", *flags).stdout) for flags in ((), (), ["--force"])
    )
    assert Path(first["engine"]).is_file()
    assert first["precision"] == "fp16"
    assert first["error"] < 0.01
    assert second["build_seconds"] is None
    assert forced["build_seconds"] is not None


def test_build_compiles_a_plants_kernel_without_a_gpu(plant_bundle, monkeypatch):
    monkeypatch.undo()  # the usual cache, which spares a compilation
    monkeypatch.setattr(requirements, "get_driver_version", lambda: None)
    assert Path(json.loads(invoke_cli("build", plant_bundle, "--json").stdout)["kernel"]).is_file()


def test_build_fails_if_it_cannot_store_the_engine(fake_trt, bundle, cache_directory):
    cache_directory.write_text("a file where the directory should be")
    with pytest.raises(TsdiffError, match="could not be stored"):
        invoke_cli("build", bundle)


def test_bad_arguments_get_one_message(bundle, tmp_path):
    assert_refused(run_cli("build", cwd=tmp_path), "model.tsdiff does not exist")
    assert_refused(run_cli("bench", bundle, "--backend", "gpu"), "all, tensorrt, cuda, cpu")
    assert_refused(run_cli("bench", bundle, "--seconds", "nan"), "--seconds")


def test_doctor_lists_a_healthy_jetson(fake_trt, jetson):
    result = invoke_cli("doctor", "--json")
    findings = {finding["subject"]: finding["found"] for finding in json.loads(result.stdout)["findings"]}
    assert result.exit_code == 0
    assert findings.items() >= {
        ("Board", "NVIDIA Jetson Orin Nano Developer Kit"),
        ("Jetson Linux", "36.4.3"),
        ("JetPack", "6.2+b77"),
        ("Power mode", "15W"),
        ("NumPy", np.__version__),
        ("CUDA driver", "12.6"),
        ("cuda-bindings", "12.9.4"),
        ("GPU", "Orin, compute capability 8.7, 8 multiprocessors"),
        ("TensorRT", "10.3.0"),
    }


def assert_doctor_suggests(hint):
    result = invoke_cli("doctor")
    assert result.exit_code == 1
    assert "Faults: 1." in result.stdout
    assert hint in result.stdout


def test_doctor_diagnoses_a_venv_that_hides_apt_packages(fake_trt, jetson, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert_doctor_suggests("sudo apt install python3-libnvinfer")
    (jetson / "python{}.{}/dist-packages/tensorrt".format(*sys.version_info)).mkdir(parents=True)
    monkeypatch.setattr(sys, "prefix", "/opt/venv")
    monkeypatch.setattr(sys, "base_prefix", "/usr")
    assert_doctor_suggests("Run: /usr/bin/python3 -m venv --system-site-packages /opt/venv")
    monkeypatch.setattr(sys, "base_prefix", "/opt/conda")
    assert_doctor_suggests("system's Python only")


def test_doctor_diagnoses_cuda_13_bindings_on_a_cuda_12_driver(fake_trt, jetson):
    sys.modules["cuda.bindings"].__version__ = "13.0.1"
    assert_doctor_suggests('pip install ".[cu12]"')


@pytest.mark.parametrize("major", [12, 13])
def test_doctor_names_the_extra_for_the_driver(fake_trt, jetson, monkeypatch, major):
    monkeypatch.setattr(requirements, "get_driver_version", lambda: (major, 0))
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert_doctor_suggests(f'pip install ".[cu{major}]"')


def test_doctor_rejects_an_old_jetpack(fake_trt, jetson, monkeypatch):
    fake_trt.module.__version__ = "8.6.2"
    assert_doctor_suggests("JetPack 6.1")
    monkeypatch.setattr(requirements, "get_driver_version", lambda: (11, 4))
    assert_doctor_suggests("JetPack 6.1")


def test_doctor_names_the_package_of_the_dla_compiler(fake_trt, jetson, monkeypatch):
    (jetson / "tensorrt.py").write_text(
        "raise ImportError('libnvdla_compiler.so: cannot open shared object')"
    )
    monkeypatch.syspath_prepend(jetson)
    monkeypatch.delitem(sys.modules, "tensorrt")
    assert_doctor_suggests("sudo apt install nvidia-l4t-dla-compiler")
    (jetson / "tensorrt.py").write_text("import os; os.kill(os.getpid(), 9)")
    assert_doctor_suggests("its import ends Python with 'Killed")


def test_doctor_survives_imports_that_raise_exit_or_abort(tmp_path):
    (tmp_path / "numpy.py").write_text("import os; os._exit(3)")
    (tmp_path / "h5py.py").write_text("raise ValueError('numpy.dtype size changed')")
    (tmp_path / "onnxruntime.py").write_text(
        "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "os.write(2, b'Assertion failed'); os.abort()"
    )
    result = run_cli("doctor", "--json", env={"PYTHONPATH": str(tmp_path)})
    findings = {finding["subject"]: finding for finding in json.loads(result.stdout)["findings"]}
    assert result.returncode == 1
    assert "status 3" in findings["NumPy"]["found"]
    assert "size changed" in findings["h5py"]["found"]
    assert "--ignore-installed h5py" in findings["h5py"]["cure"]
    assert "Abort" in findings["ONNX Runtime"]["found"]
    assert "Assertion failed" in findings["ONNX Runtime"]["found"]


@pytest.mark.parametrize(
    ("machine", "online", "version", "aborts"),
    [
        ("aarch64", "0-7", "1.23.2", True),
        ("aarch64", "0-11", "1.23.2", False),
        ("aarch64", "0-7", "1.27.0", False),
        ("x86_64", "0-7", "1.23.2", False),
    ],
)
def test_an_onnx_runtime_that_would_abort_is_not_imported(
    fake_trt, jetson, loaded_bundle, monkeypatch, machine, online, version, aborts
):
    files = {
        "online": f"{online}\n",
        "present": "0-11\n",
        "onnxruntime.py": "raise ImportError('it was imported')",
        f"onnxruntime-{version}.dist-info/METADATA": f"Name: onnxruntime\nVersion: {version}\n",
    }
    for name, content in files.items():
        (jetson / name).parent.mkdir(exist_ok=True)
        (jetson / name).write_text(content)
    monkeypatch.syspath_prepend(jetson)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.setattr(board, "CPU_DIRECTORY", jetson)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    with pytest.raises(TsdiffError, match="only cores 0-7 of 0-11" if aborts else "it was imported"):
        open_backend(loaded_bundle, "cpu")
    assert_doctor_suggests("nvpmodel" if aborts else "--ignore-installed onnxruntime")


def test_what_onnx_runtime_prints_stays_out_of_the_json(cuda_provider, bundle, monkeypatch):
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: print("Failed to load libcudnn.so.9"))
    result = invoke_cli("bench", bundle, "--backend", "cuda", "--json", *SHORT_BENCH)
    assert json.loads(result.stdout)["passed"]
    assert "libcudnn" in result.stderr


def test_no_driver_is_a_fault_on_a_jetson(no_driver, jetson):
    assert_doctor_suggests("sudo apt install nvidia-jetpack")


def test_no_driver_is_no_fault_elsewhere(no_driver, monkeypatch, tmp_path):
    for name in ("TEGRA_RELEASE", "BOARD_MODEL"):
        monkeypatch.setattr(board, name, tmp_path / "absent")
    result = invoke_cli("doctor")
    assert result.exit_code == 0
    assert "will run on the CPU" in result.stdout


def test_bench_measures_every_back_end_and_reports_the_board(fake_trt, jetson, bundle):
    result = invoke_cli("bench", bundle, "--json", *SHORT_BENCH)
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert report["passed"]
    assert report["board"]["power_mode"] == "15W"
    tensorrt, _, cpu = report["results"]
    assert (tensorrt["backend"], tensorrt["tolerance"], cpu["tolerance"]) == ("tensorrt", 0.01, 0.001)
    for row in (tensorrt, cpu):
        assert row["status"] == "passed"
        assert row["error"] <= row["tolerance"]
        assert 0 < row["latency_ms"] <= row["latency_p99_ms"]
        assert row["windows_per_second"] > 0
    assert fake_trt.driver.count_live_resources() == 0


def test_bench_fails_if_a_back_end_is_available_but_wrong(fake_trt, loaded_bundle, bundle):
    fake_trt.distortions = dict.fromkeys(loaded_bundle.graphs.values(), np.zeros_like)
    result = invoke_cli("bench", bundle, *SHORT_BENCH)
    assert result.exit_code == 1
    assert "fails the known-answer check" in result.stdout


def test_bench_checks_the_cpu_too(bundle, monkeypatch):
    monkeypatch.setattr(CpuBackend, "run", lambda self, inputs: inputs["noise"] * np.nan)
    result = invoke_cli("bench", bundle, "--backend", "cpu", "--json", *SHORT_BENCH)
    (cpu,) = json.loads(result.stdout)["results"]
    assert result.exit_code == 1
    assert (cpu["status"], cpu["error"]) == ("failed", None)


def test_a_missing_back_end_fails_bench_only_if_it_is_named(no_driver, bundle):
    assert invoke_cli("bench", bundle, *SHORT_BENCH).exit_code == 0
    explicit_result = invoke_cli("bench", bundle, "--backend", "tensorrt", *SHORT_BENCH)
    assert explicit_result.exit_code == 1
    assert "unavailable" in explicit_result.stdout
