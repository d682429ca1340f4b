"""Time and memory of train, export and evaluate on large tables, through the command line.

The number of updates is reduced: their cost does not depend on the data size, and would dominate.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv

from harness import BenchmarkCase, Result, format_markdown_table, run_benchmarks

SHORT_TRAINING = ["--set=training.updates=20", "--set=distillation.updates=20"]
COLUMN_OPTIONS = ["--run-column=pump", "--run-to-failure", "--condition=mode"]
MEMORY_CASES = [(10_000_000, 100, 2), (10_000_000, 100, 8)]  # rows, units, sensors
GROWTH_CASES = [(20_000, 100, 14), (200_000, 1000, 14)]  # FD001's size, and ten times that
COMMANDS = ("train", "export", "evaluate")


def write_table(path: Path, row_count: int, unit_count: int, sensor_count: int) -> None:
    """Write a timestamped CSV of pumps that wear out, in two modes. Every other sensor is rounded."""
    rng, life_rows = np.random.default_rng(0), row_count // unit_count
    wear = np.linspace(0, 1, life_rows) ** 3
    with path.open("wb") as file:
        for unit in range(unit_count):
            columns = {
                "time": np.datetime64("2020-01-01T00:00:00")
                + np.arange(unit * life_rows, (unit + 1) * life_rows),
                "pump": np.full(life_rows, unit),
                "mode": np.where(np.arange(life_rows) < life_rows / 2, "idle", "load"),
            }
            for index in range(sensor_count):
                readings = 50 + rng.normal() + 5 * wear + rng.normal(size=life_rows)
                columns[f"sensor_{index}"] = (readings if index % 2 else readings.round(1)).astype(np.float32)
            pyarrow.csv.write_csv(
                pyarrow.table(columns), file, pyarrow.csv.WriteOptions(include_header=not unit)
            )


def measure_command(directory: str, *arguments: str) -> Result:
    """Return the CPU seconds and the peak resident MB of one CLI command."""
    with subprocess.Popen([sys.executable, "-m", "tsdiff_edge", *arguments], cwd=directory) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    return {"seconds": usage.ru_utime + usage.ru_stime, "mb": usage.ru_maxrss * 1024 / 1e6}


def measure_main_job(row_count: int, unit_count: int, sensor_count: int, with_evaluate: bool) -> Result:
    with tempfile.TemporaryDirectory() as directory:
        write_table(Path(directory, "plant.csv"), row_count, unit_count, sensor_count)
        result = {"train": measure_command(directory, "train", "plant.csv", *COLUMN_OPTIONS, *SHORT_TRAINING)}
        result["export"] = measure_command(directory, "export", "--steps=1")
        if with_evaluate:
            result["evaluate"] = measure_command(directory, "evaluate", "model.tsdiff", "--real=plant.csv")
    return result


def _render_memory(results: list[Result]) -> str:
    rows = []
    for (row_count, _, sensor_count), result in zip(MEMORY_CASES, results, strict=True):
        size_mb = row_count * sensor_count * 4 / 1e6
        measured = [f"{usage['mb']:,.0f} MB, {usage['seconds']:.0f} s" for usage in result.values()]
        rows.append([sensor_count, f"{size_mb:,.0f} MB", *measured])
    return format_markdown_table(["sensors", "data as float32", *COMMANDS[:2]], rows)


def _render_growth(results: list[Result]) -> str:
    baseline, tenfold = results

    def format_change(name: str, key: str) -> str:
        before, after = baseline[name][key], tenfold[name][key]
        return f"{before:.0f} → {after:.0f} (× {after / before:.1f})"

    rows = [[name, format_change(name, "seconds"), format_change(name, "mb")] for name in COMMANDS]
    return format_markdown_table(["command", "CPU seconds", "peak MB"], rows)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {
            "memory": (
                [BenchmarkCase(measure_main_job, (*case, False)) for case in MEMORY_CASES],
                _render_memory,
            ),
            "growth": (
                [BenchmarkCase(measure_main_job, (*case, True)) for case in GROWTH_CASES],
                _render_growth,
            ),
        },
    )
