"""Measure a plant's `train` and `export` through the command line, alone and beside busy processes.

Run it on an idle machine. Nothing is cached.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import COMMAND, ROOT, format_markdown_table

BUSY_PROCESS_COUNT = 4
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@contextmanager
def run_busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def measure_commands(checkout: Path, commands: list[list[str]], busy_count: int) -> list[float]:
    """Return each command's wall seconds and CPU seconds, with the code in `checkout`."""
    environment = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
    environment["PYTHONPATH"] = os.pathsep.join(str(checkout / part) for part in ("", "runtime", "export"))
    seconds = []
    with tempfile.TemporaryDirectory() as directory, run_busy_processes(busy_count):
        for command in commands:
            start_time, start_cpu = time.monotonic(), sum(os.times()[2:4])
            subprocess.run(
                [*COMMAND, *command], cwd=directory, env=environment, check=True, stdout=sys.stderr
            )
            seconds += [time.monotonic() - start_time, sum(os.times()[2:4]) - start_cpu]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="simulator:plant", help="a CSV file with a column `run`")
    parser.add_argument("--baseline", type=Path, help="another checkout, which is measured alone")
    parser.add_argument(
        "--set", action="append", default=[], help="a setting of `train`, as in training.updates=500"
    )
    options = parser.parse_args()
    train = ["train", *(f"--set={change}" for change in options.set)]
    is_file = Path(options.data).is_file()
    train += [str(Path(options.data).resolve()), "--run-column", "run"] if is_file else [options.data]
    cases = [("alone", ROOT, 0), (f"beside {BUSY_PROCESS_COUNT} busy processes", ROOT, BUSY_PROCESS_COUNT)]
    if options.baseline:
        cases.append(("baseline, alone", options.baseline.resolve(), 0))
    rows, reference = [], None
    for name, checkout, busy_count in cases:
        seconds = measure_commands(checkout, [train, ["export", "--trt"]], busy_count)
        wall, cpu = sum(seconds[::2]), sum(seconds[1::2])
        reference = reference or (wall, cpu)
        rows.append([name, *map(round, seconds), wall / reference[0], cpu / reference[1]])
    header = ["", "train, s", "train, CPU s", "export, s", "export, CPU s", "wall ÷ alone", "CPU ÷ alone"]
    print(format_markdown_table(header, rows))


if __name__ == "__main__":
    main()
