"""The commands that prepare and check a device: build, doctor and bench."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tsdiff_edge.cli.common import DEFAULT_BUNDLE, JsonOption, print_json
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.progress import format_table, log

if TYPE_CHECKING:
    from tsdiff_runtime.bench import BenchmarkReport

BundleArgument = Annotated[Path, typer.Argument(metavar="[BUNDLE]", help="A .tsdiff file.")]


def build(
    bundle: BundleArgument = DEFAULT_BUNDLE,
    force: Annotated[bool, typer.Option("--force", help="Build even if an engine is stored.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Compile, check and store what a bundle needs on this device."""
    from tsdiff_runtime.backends.tensorrt import open_tensorrt
    from tsdiff_runtime.device import requirements
    from tsdiff_runtime.engines.bundles import compile_decoder, load_bundle

    loaded = load_bundle(bundle)
    if kernel_path := compile_decoder(loaded):
        log.info(f"The decoder's kernel is compiled: {kernel_path}")
        if requirements.get_driver_version() is None:
            log.info("No NVIDIA driver was found, so there is no TensorRT engine to build.")
            if as_json:
                print_json({"kernel": kernel_path, "engine": None, "engines": {}})
            return
    with closing(open_tensorrt(loaded, rebuild=force)) as backend:
        if any(file.path is None for file in backend.engine_files.values()):
            raise TsdiffError("The engine works but could not be stored, so each run would build it again.")
    for path, seconds in backend.engine_files.values():
        log.info(f"{'Already built' if seconds is None else f'Built in {seconds:.0f} s'}: {path}")
    log.info(f"{backend.description}.")
    log.info(f"It matches the known answer to {backend.error:.3%} of a channel's standard deviation.")
    if as_json:
        print_json(
            {
                "kernel": kernel_path,
                "engine": backend.engine_path,
                "engines": {name: file.path for name, file in backend.engine_files.items()},
                "precision": backend.precision,
                "description": backend.description,
                "error": backend.error,
                "build_seconds": backend.build_seconds,
            }
        )


def doctor(as_json: JsonOption = False) -> None:
    """Check this device's setup, and say how to fix each problem."""
    from tsdiff_runtime.device.doctor import run_diagnostics

    diagnosis = run_diagnostics()
    if as_json:
        print_json(asdict(diagnosis))
    else:
        rows = []
        for finding in diagnosis.findings:
            rows.append((finding.subject, finding.found))
            if finding.cure:
                rows.append(("", f"-> {finding.cure}"))
        print(format_table(("what", "found"), rows))
        print(f"\n{diagnosis.verdict}")
    if not diagnosis.healthy:
        raise typer.Exit(1)


def bench(
    bundle: BundleArgument = DEFAULT_BUNDLE,
    backend: Annotated[str, typer.Option(help="all, tensorrt, cuda or cpu.")] = "all",
    seconds: Annotated[float, typer.Option(help="How long to time each back end.")] = 3.0,
    as_json: JsonOption = False,
) -> None:
    """Check each back end against the bundle's known answer, and time it."""
    from tsdiff_runtime.bench import run_benchmark
    from tsdiff_runtime.engines.bundles import load_bundle

    report = run_benchmark(load_bundle(bundle), backend, seconds)
    if as_json:
        print_json(asdict(report))
    else:
        _print_report(report)
    if not report.passed:
        raise typer.Exit(1)


def _print_report(report: "BenchmarkReport") -> None:
    board, (window, channels) = report.board, report.window_shape
    print(f"Board: {board.model}" + (f", power mode {board.power_mode}" if board.power_mode else ""))
    print(f"Model: {window} rows × {channels} channels, {report.steps}-step sampler\n")
    header = ("back end", "result", "error", "allowed", "1 window, ms", "99th percentile", "windows/s")
    rows = [
        (
            result.backend,
            result.status,
            _format_number(result.error, ".4%"),
            _format_number(result.tolerance, ".1%"),
            _format_number(result.latency_ms, ".2f"),
            _format_number(result.latency_p99_ms, ".2f"),
            _format_number(result.windows_per_second, ",.0f"),
        )
        for result in report.results
    ]
    print(format_table(header, rows), end="\n\n")
    for result in report.results:
        print(f"{result.backend}: {result.detail}")


def _format_number(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
