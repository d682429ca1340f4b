"""Kill train, export, build and generate at seeded random times, and check the files that remain.

Every command runs on a mixture model and on a plant model. Commands are forked after the imports, so that no
kill is wasted on start-up. `build` runs on the tests' fakes of TensorRT and CUDA.
"""

import argparse
import hashlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from harness import ROOT, format_markdown_table
from tsdiff_edge import cli
from tsdiff_edge.training import trainer
from tsdiff_edge.training.run import Run
from tsdiff_edge.training.run_directory import is_run_directory
from tsdiff_runtime import Generator, TsdiffError, read_windows
from tsdiff_runtime.device import requirements
from tsdiff_runtime.device.cache import CHECKSUM_BYTES

sys.path.insert(0, str(ROOT / "tests"))
from device.fake_cuda import FakeDriver
from device.fake_tensorrt import FakeTensorRt
from support import TINY_OPTIONS

CHECKPOINT_SECONDS = 0.1  # a tiny run would otherwise end before its first checkpoint
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")


class KillJob(NamedTuple):
    arguments: list[str]  # run in a separate directory, and write to its subdirectory `out`
    variant_arguments: list[str]  # extra arguments that give a different output, to be overwritten
    read_output: Callable[[Path], object]  # returns the content of `out`, or raises if it is corrupt


def _read_run_state(output_directory: Path) -> str:
    run = Run.load(output_directory)
    return run.compute_teacher_sha256() if run.progress.finished else "checkpoint"


def _read_bundle_output(output_directory: Path) -> bytes:
    return Generator.load(output_directory / "a.tsdiff", "cpu").generate(8, seed=0).values.tobytes()


def _verify_engines(output_directory: Path) -> bool:
    stored = [path.read_bytes() for path in output_directory.glob("[!.]*")]
    if any(
        content[:CHECKSUM_BYTES] != hashlib.sha256(content[CHECKSUM_BYTES:]).digest() for content in stored
    ):
        raise TsdiffError("a stored engine fails its checksum")
    return True


def _build_jobs(work_directory: Path, model: str, data: str, window_count: int) -> dict[str, KillJob]:
    """Return the jobs by name. A job reads an earlier job's output from the directory with that name."""
    run, bundle = (
        str(work_directory / f"train, {model}" / "out"),
        str(work_directory / f"export, {model}" / "out" / "a.tsdiff"),
    )
    return {
        f"train, {model}": KillJob(
            ["train", data, "--out=out", *TINY_OPTIONS], ["--seed=1"], _read_run_state
        ),
        f"export, {model}": KillJob(
            ["export", run, "--out=out/a.tsdiff", "--steps=1", "--trt"],
            ["--set=distillation.updates=5"],
            _read_bundle_output,
        ),
        f"build, {model}": KillJob(["build", bundle], [], _verify_engines),
        f"generate, {model}": KillJob(
            [
                "generate",
                "--model",
                bundle,
                "--out=out/a.h5",
                f"-n{window_count}",
                "--seed=0",
                "--backend=cpu",
            ],
            ["--hi=0.5"],
            lambda output_directory: read_windows(output_directory / "a.h5").values.tobytes(),
        ),
    }


def _run_cli(directory: Path, arguments: list[str], ready: "multiprocessing.synchronize.Event") -> None:
    os.chdir(directory)
    os.dup2(os.open(directory / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    os.environ["TSDIFF_EDGE_CACHE"], trainer.CHECKPOINT_SECONDS = "out", CHECKPOINT_SECONDS
    if arguments[0] == "build":
        driver, requirements.get_driver_version = FakeDriver(), lambda: (12, 6)
        sys.modules["cuda.bindings"] = SimpleNamespace(__version__="12.9.4")
        sys.modules["cuda.bindings.driver"], sys.modules["tensorrt"] = driver, FakeTensorRt(driver).module
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    sys.argv[1:] = arguments
    ready.set()
    cli.main()


def start_command(directory: Path, arguments: list[str]) -> multiprocessing.Process:
    directory.mkdir(exist_ok=True)
    ready = PROCESS_CONTEXT.Event()
    process = PROCESS_CONTEXT.Process(target=_run_cli, args=(directory, arguments, ready))
    process.start()
    ready.wait()
    return process


def run_to_completion(directory: Path, arguments: list[str]) -> float:
    """Return the command's duration in seconds."""
    process, started = start_command(directory, arguments), time.monotonic()
    process.join()
    if process.exitcode:
        raise TsdiffError((directory / "log").read_text())
    return time.monotonic() - started


def _find_partial_files(directory: Path) -> list[Path]:
    paths = [*directory.glob(".*.partial"), *directory.glob("out/.*.partial")]
    return [path for path in paths if not path.name.endswith(".lock.partial")]


def interrupt_command(
    directory: Path, arguments: list[str], delay: float, during_write: bool, signal_number: int
) -> bool:
    """Return whether the signal arrived before the command ended. `during_write` waits for a partial file."""
    process = start_command(directory, arguments)
    process.join(delay)
    while during_write and process.is_alive() and not _find_partial_files(directory):
        time.sleep(1e-4)
    if process.is_alive():
        os.kill(process.pid, signal_number)
    process.join()
    return process.exitcode != 0


def check_output(
    directory: Path, job: KillJob, expected: object, previous: object, signal_number: int
) -> str:
    """Return the output's state after a kill. Raise if it is corrupt, or if a rerun cannot complete it."""
    output_directory, is_training = directory / "out", job.arguments[0] == "train"
    if signal_number != signal.SIGKILL and (
        _find_partial_files(directory) or "Traceback" in (directory / "log").read_text()
    ):
        raise TsdiffError(f"the command did not exit cleanly: {(directory / 'log').read_text()}")
    exists = is_run_directory(output_directory) if is_training else any(output_directory.glob("[!.]*"))
    actual = job.read_output(output_directory) if exists else None
    states = {"checkpoint": "checkpoint", expected: "whole", previous: "as before"}
    if actual not in states:
        raise TsdiffError("the output is neither the previous nor the expected one")
    should_resume = is_training and (actual is None or actual != previous)
    run_to_completion(directory, [*job.arguments, "--resume" if should_resume else "--force"])
    if job.read_output(output_directory) != expected or _find_partial_files(directory):
        raise TsdiffError("the next command did not give the uninterrupted result, or left partial files")
    return states[actual]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--signal", choices=["KILL", "TERM", "INT"], default="KILL")
    options = parser.parse_args()
    rng, signal_number = np.random.default_rng(options.seed), signal.Signals[f"SIG{options.signal}"]
    PROCESS_CONTEXT.set_forkserver_preload(
        ["__main__", "tsdiff_export.pipeline", "torch._dynamo", "torch.onnx"]
    )
    with tempfile.TemporaryDirectory() as name:
        work_directory, rows = Path(name), []
        jobs = _build_jobs(work_directory, "mixture", "simulator", 20_000) | _build_jobs(
            work_directory, "plant", "simulator:plant", 2000
        )
        for index, (name, job) in enumerate(jobs.items()):
            run_to_completion(work_directory / name, job.arguments)
            seconds = run_to_completion(work_directory / "old", [*job.arguments, *job.variant_arguments])
            expected, previous = (
                job.read_output(work_directory / subdirectory / "out") for subdirectory in (name, "old")
            )
            counts: Counter[str] = Counter()
            while counts["kills"] < len(range(index, options.kills, len(jobs))):
                directory, overwrites, during_write = work_directory / "trial", *(rng.random(2) < 0.5)
                shutil.rmtree(directory, ignore_errors=True)
                if overwrites:
                    shutil.copytree(work_directory / "old", directory)
                arguments = [*job.arguments, *["--force"] * int(overwrites)]
                if not interrupt_command(
                    directory, arguments, rng.uniform(0, seconds), during_write, signal_number
                ):
                    continue
                counts.update(kills=1, writing=int(bool(_find_partial_files(directory))))
                try:
                    counts[
                        check_output(
                            directory, job, expected, previous if overwrites else None, signal_number
                        )
                    ] += 1
                except TsdiffError as error:
                    counts["faults"] += 1
                    print(f"{name}: {error}", file=sys.stderr)
            shutil.rmtree(work_directory / "old")
            rows.append(
                [
                    name,
                    *map(
                        counts.__getitem__, ("kills", "writing", "as before", "checkpoint", "whole", "faults")
                    ),
                ]
            )
    print(
        format_markdown_table(
            ["command", "kills", "during a write", "previous output", "checkpoint", "complete", "failures"],
            rows,
        )
    )
    sys.exit(any(row[-1] for row in rows))


if __name__ == "__main__":
    main()
