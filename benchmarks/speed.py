"""Measure the speed of `generate`, as ratios within one run. Run it on an idle machine.

Export chooses the student's size from the trained teacher, so the C-MAPSS models have default settings. The
others have their presets' full networks and train for a few updates, since speed does not depend on weights.
"""

import argparse
import compileall
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import h5py
import numpy as np
from scipy.signal import lfilter

import tsdiff_edge
import tsdiff_runtime
from cmapss_scores import get_cmapss_model
from harness import COMMAND, MINIMAL_TRAINING, CachedModel, format_markdown_table, get_data_directory
from tsdiff_edge import Recording, Recordings, load_teacher
from tsdiff_runtime import Generator
from tsdiff_runtime.bundle.manifest import Bundle
from tsdiff_runtime.bundle.validation.graph import infer_shapes
from tsdiff_runtime.bundle.validation.onnx_file import read_graph

WINDOW_COUNT, MEMORY_WINDOW_COUNT, FORMAT_WINDOW_COUNT, VIBRATION_WINDOW_COUNT = (
    200_000,
    1_000_000,
    50_000,
    32_768,
)
SHAPES = ((48, 1), (48, 16), (48, 64), (4096, 2))  # rows, channels
PLANT_WINDOW_COUNTS = {1: 100_000, 6: 100_000, 16: 20_000, 64: 4096}  # by channels
PLANT_READINGS = 2**17  # of one long recording
SHAPE_VALUES = 2**24  # generated for each shape
REPEATS, COLD_START_REPEATS, SINGLE_CALLS = 3, 15, 3000
PAPER_STEPS, PAPER_BATCH_SIZE = 5, 256  # every step costs the same, so a few are timed and scaled to all
# A child's peak memory starts from its parent's, so the command is measured from a small parent process.
PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stderr=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)

TableRows = Iterator[tuple[str, str]]  # the measure and its result


def time_call(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def time_command(*arguments: object) -> float:
    return time_call(partial(subprocess.run, list(map(str, arguments)), check=True, capture_output=True))


@contextmanager
def create_output_path(suffix: str = ".h5") -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory, f"out{suffix}")


def time_generate(bundle: Bundle, count: int, suffix: str = ".h5", length: int = 0) -> float:
    """Return the seconds for the whole `generate` command."""
    options = ["--hi", 0.5, "-n", count, *(("--length", length) if length else ())]
    with create_output_path(suffix) as output_path:
        return time_command(*COMMAND, "generate", "--model", bundle.path, *options, "--out", output_path)


def time_floor(count: int, shape: tuple[int, int]) -> float:
    """Return the seconds for one NumPy thread to draw (count, *shape) normals and write them with h5py."""
    rng, batch_size = np.random.default_rng(0), max(1, 2**20 // math.prod(shape))

    def write_normals() -> None:
        with h5py.File(output_path, "w") as file:
            dataset = file.create_dataset("windows", (count, *shape), np.float32)
            for start in range(0, count, batch_size):
                size = min(batch_size, count - start)
                dataset[start : start + size] = rng.standard_normal((size, *shape), np.float32)

    with create_output_path() as output_path:
        return time_call(write_normals)


@cache
def get_main_bundle() -> Bundle:
    return get_cmapss_model("FD001", 48).get_bundle()


def count_flops(bundle: Bundle) -> float:
    """Return the floating-point operations in the convolutions and matrix products of one window."""
    graph = read_graph(bundle.graphs["fp32"])

    def iter_node_flops(batch_size: int) -> Iterator[int]:
        tensor_shapes = {name: tensor.shape for name, tensor in infer_shapes(graph, batch_size).items()}
        for node in graph.nodes:
            if node.operator in ("Conv", "MatMul", "Gemm"):
                left, right = (tensor_shapes[name] for name in node.inputs[:2])
                terms = math.prod(right[1:]) if node.operator == "Conv" else left[-1]
                yield 2 * terms * math.prod(tensor_shapes[node.outputs[0]])

    return sum(iter_node_flops(2)) - sum(iter_node_flops(1))


def compare_with_floor(bundle: Bundle, count: int, repeats: int = REPEATS) -> tuple[float, float]:
    """Return the windows per second, and the time as a multiple of `time_floor`."""
    shape = bundle.manifest.card.window_shape
    floors, times = [], []
    for _ in range(repeats):
        floors += [time_floor(count, shape) for _ in range(REPEATS)]  # short, and therefore noisier
        times.append(time_generate(bundle, count))
    floor_seconds, elapsed = statistics.median(floors), statistics.median(times)
    return count / elapsed, elapsed / floor_seconds


def measure_throughput() -> TableRows:
    bundle = get_main_bundle()
    for name, subset_bundle in (("FD004", get_cmapss_model("FD004", 48).get_bundle()), ("FD001", bundle)):
        rate, ratio = compare_with_floor(subset_bundle, WINDOW_COUNT)
        yield f"{name}, {WINDOW_COUNT:,} windows ÷ the baseline", f"{ratio:.2f} ({rate:,.0f} windows/s)"

    run = get_cmapss_model("FD001", 48, "diff-mts", **MINIMAL_TRAINING).run
    generate_with_paper_preset = partial(
        load_teacher(run.path, backend="cpu", steps=PAPER_STEPS).generate, PAPER_BATCH_SIZE, hi=0.5
    )
    paper_rate = (
        PAPER_BATCH_SIZE
        * PAPER_STEPS
        / run.settings.sampling.steps
        / min(time_call(generate_with_paper_preset), time_call(generate_with_paper_preset))
    )
    yield "… speed ÷ `diff-mts`", f"{rate / paper_rate:,.0f} ({paper_rate:.1f} windows/s)"

    square = np.ones((2048, 2048), np.float32)
    peak_flops = 2 * len(square) ** 3 / min(time_call(lambda: square @ square) for _ in range(5))
    fraction = count_flops(bundle) * rate / peak_flops
    yield "… fraction of the matrix-product rate", f"{fraction:.0%} of {peak_flops / 1e9:.0f} GFLOP/s"


def measure_latency() -> TableRows:
    with Generator.load(get_main_bundle().path, "cpu") as generator:
        times = [1000 * time_call(lambda: generator.generate(1, hi=0.5)) for _ in range(SINGLE_CALLS)]
    yield "One window, loaded", f"{np.median(times):.2f} ms"
    yield "… 99th percentile", f"{np.percentile(times, 99):.2f} ms"


def measure_start_up() -> TableRows:
    imports = partial(time_command, sys.executable, "-c", "import numpy, h5py, onnxruntime")
    commands = {
        "imports": imports,
        "Cold `generate`": partial(time_generate, get_main_bundle(), 256),
        "`--help`": partial(time_command, *COMMAND, "--help"),
        "A plant's first row": partial(time_generate, get_plant_bundle(6), 1, length=1),
    }
    times = dict(
        zip(
            commands,
            np.transpose([[run() for run in commands.values()] for _ in range(COLD_START_REPEATS)]),
            strict=True,
        )
    )
    for name, base, base_label in (
        ("Cold `generate`", "imports", "the imports"),
        ("`--help`", "imports", "the imports"),
        ("A plant's first row", "Cold `generate`", "that cold `generate`"),
    ):
        result = f"{np.median(times[name] / times[base]):.2f} ({np.median(times[name]):.2f} s)"
        yield f"{name} ÷ {base_label}", result


def measure_memory() -> TableRows:
    for name, bundle, count, suffix in (
        ("FD001", get_main_bundle(), MEMORY_WINDOW_COUNT, ".h5"),
        ("FD001", get_main_bundle(), MEMORY_WINDOW_COUNT, ".parquet"),
        *(
            (
                f"a plant of {channel_count} channels",
                get_plant_bundle(channel_count),
                PLANT_WINDOW_COUNTS[channel_count] // 4,
                ".h5",
            )
            for channel_count in (6, 16, 64)
        ),
    ):
        with create_output_path(suffix) as output_path:
            arguments = ["generate", "--model", bundle.path, "-n", str(count), "--out", output_path]
            peak = int(
                subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *COMMAND, *arguments])
            )
        yield f"Peak memory, {name}, {count:,} windows to `{suffix}`", f"{peak / 1e6:.0f} MB"


def measure_vibration() -> TableRows:
    settings = MINIMAL_TRAINING | {"distillation.matching_updates": 1}
    bundle = CachedModel("minimal-xjtu", get_data_directory("xjtu"), settings=settings).get_bundle(1)
    metadata = bundle.manifest.card
    ratio = (
        VIBRATION_WINDOW_COUNT
        * metadata.window
        / metadata.schema.sample_rate
        / time_generate(bundle, VIBRATION_WINDOW_COUNT)
    )
    yield "XJTU-SY, 2 channels at 25.6 kHz, ÷ real time", f"{ratio:.0f}"


def measure_formats() -> TableRows:
    suffixes = (".h5", ".npz", ".parquet", ".csv")
    times = [time_generate(get_main_bundle(), FORMAT_WINDOW_COUNT, suffix) for suffix in suffixes]
    for suffix, elapsed in zip(suffixes[1:], times[1:], strict=True):
        yield f"To `{suffix}` ÷ to `.h5`, {FORMAT_WINDOW_COUNT:,} windows", f"{elapsed / times[0]:.2f}"


def get_drift_bundle(rows: int, channels: int, recipe: str = "mixture", steps: int = 1) -> Bundle:
    """Return a minimally trained bundle for 6 lives of coloured noise around a drift."""
    rng, hi = np.random.default_rng(0), np.linspace(1, 0, rows + 300)
    noises = lfilter([1], [1, -0.5], rng.normal(size=(6, len(hi), channels)), axis=1)
    data = Recordings.join([Recording(noise + 3 * hi[:, None] ** 2, {"hi": hi}) for noise in noises])
    settings = MINIMAL_TRAINING | {"data.window": rows, "stages.recipe": recipe}
    return CachedModel(f"minimal-{channels}", data, settings=settings).get_bundle(steps)


def measure_shapes() -> TableRows:
    for rows, channels in SHAPES:
        with (
            Generator.load(get_drift_bundle(rows, channels).path, "cpu") as generator,
            create_output_path() as output_path,
        ):
            shape = generator.metadata.window_shape
            count = SHAPE_VALUES // (shape[0] * max(shape[1], 8))
            elapsed = time_call(partial(generator.write, output_path, count))
        result = f"{elapsed / time_floor(count, shape):.1f} ({count / elapsed:,.0f} windows/s)"
        yield f"{rows} rows × {channels}, loaded, ÷ the baseline", result


def get_plant_bundle(channels: int) -> Bundle:
    """Return a bundle with four steps, which `export` selects for most plants."""
    return get_drift_bundle(48, channels, "plant", 4)


def measure_plant() -> TableRows:
    rates = {}
    for channels, count in PLANT_WINDOW_COUNTS.items():
        bundle, rows = get_plant_bundle(channels), PLANT_READINGS // max(channels, 4)
        rates[channels], ratio = compare_with_floor(bundle, count, REPEATS if channels == 6 else 1)
        result = f"{ratio:.0f} ({rates[channels]:,.0f} windows/s)"
        yield f"A plant of 48 rows × {channels}, {count:,} windows ÷ the baseline", result
        with Generator.load(bundle.path, "cpu") as generator:
            recording_rate = rows / time_call(partial(generator.generate, length=rows))
        result = f"1 ÷ {48 * rates[channels] / recording_rate:.0f} ({recording_rate:,.0f} rows/s)"
        yield "… one long recording, loaded, as a fraction of those rows", result
    exponent = math.log(rates[6] / rates[64]) / math.log(64 / 6)
    yield "A plant's cost from 6 to 64 channels, as a power of their number", f"{exponent:.2f}"


PARTS = {
    measure.__name__.removeprefix("measure_"): measure
    for measure in (
        measure_latency,
        measure_start_up,
        measure_throughput,
        measure_memory,
        measure_vibration,
        measure_formats,
        measure_shapes,
        measure_plant,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    selected = parser.parse_args().parts or PARTS
    if unknown := set(selected) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}, expected any of: {', '.join(PARTS)}")
    for package in (tsdiff_edge, tsdiff_runtime):  # as pip does on installing
        compileall.compile_dir(package.__path__[0], quiet=1)
    print(format_markdown_table(["measure", "result"], []))
    for name in selected:
        for row in PARTS[name]():
            print(f"| {' | '.join(row)} |", flush=True)
