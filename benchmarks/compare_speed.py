"""Compare the CPU time of `generate` and `stream` with that of another checkout, on the same data's models.

Every command is timed for one window and for many rows, which separates its start from its cost per row.
The checkouts alternate, and each gets as many rows as it generates in a few seconds.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tsdiff_runtime import Generator

ROOT = Path(__file__).resolve().parents[1]
KINDS = ("recording", "windows", "stream", "fill", "continue")
YEAR_ROWS = 525_600  # one a minute
# Readings per command. The baseline is assumed to be this many times slower for a single recording.
READINGS, BASELINE_SLOWDOWN = 2**18, 12


class Installation(NamedTuple):
    checkout: Path
    bundle: Path

    def run_command(self, *arguments: object) -> float:
        """Return the command's CPU seconds."""
        paths = os.pathsep.join(str(self.checkout / part) for part in ("", "runtime", "export"))
        command = [sys.executable, "-m", "tsdiff_edge", *map(str, arguments), "--model", str(self.bundle)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            command, cwd=self.checkout, env=os.environ | {"PYTHONPATH": paths}, **quiet
        ) as process:
            errors = process.stderr.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(errors.decode())
        return usage.ru_utime + usage.ru_stime


def build_arguments(kind: str, row_count: int, generator: Generator, directory: Path) -> list[object]:
    window, names = generator.metadata.window, generator.metadata.schema.channel_names
    generate, table = ["generate", "--out", directory / "out.h5", "--force"], directory / "real.csv"
    if kind in ("fill", "continue"):
        values = np.resize(
            generator.generate(length=window, seed=0).values[0],
            (row_count if kind == "fill" else window, len(names)),
        )
        if kind == "fill":
            values[1::2, 0] = np.nan
        np.savetxt(table, values, "%.6g", ",", header=",".join(names), comments="")
    return {
        "recording": [*generate, "--length", row_count],
        "windows": [*generate, "-n", row_count // window],
        "stream": ["stream", "--rows", row_count, "--speed", "inf"],
        "fill": [*generate, "--fill", table],
        "continue": [*generate, "--continue-from", table, "--length", row_count],
    }[kind]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the baseline's source tree")
    parser.add_argument("baseline_bundle", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+", help="for this checkout")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    installations = [Installation(options.checkout.resolve(), options.baseline_bundle.resolve())]
    installations += [Installation(ROOT, bundle.resolve()) for bundle in options.bundles]
    generator = Generator.load(options.bundles[0], "cpu")  # also fills the kernel's cache
    window, rows = generator.metadata.window, READINGS // len(generator.metadata.schema.channels)
    print("| request | bundle | start, s | µs a row | speed-up for a year of minutes |")
    print("| --- " * 5 + "|")
    for kind in options.kinds:
        row_counts = [rows // BASELINE_SLOWDOWN, *[rows] * len(options.bundles)]
        row_counts = [2 * rows // window * window if kind == "windows" else count for count in row_counts]
        costs = np.empty((options.repeats, len(installations), 2))
        with tempfile.TemporaryDirectory() as directory:
            for repeat, index, is_long in np.ndindex(costs.shape):
                arguments = build_arguments(
                    kind, row_counts[index] if is_long else window, generator, Path(directory)
                )
                costs[repeat, index, is_long] = installations[index].run_command(*arguments)
        start, total = costs.mean(axis=0).T
        per_row = (total - start) / (np.array(row_counts) - window)
        year = start + YEAR_ROWS * per_row
        for index, installation in enumerate(installations):
            figures = f"{start[index]:.2f} | {1e6 * per_row[index]:.0f} | {year[0] / year[index]:.1f}"
            print(
                f"| {kind} | {installation.bundle.name} | {figures} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
