"""The command line. A command imports its modules when it runs, so start-up is fast and needs no torch."""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, NoReturn

from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.progress import log
from tsdiff_runtime.version import VERSION

if TYPE_CHECKING:
    import typer

# Command → the module of this package that defines it, in the order of --help.
COMMANDS = {
    **{
        name: name
        for name in ("train", "export", "generate", "stream", "merge", "assess", "evaluate", "inspect")
    },
    **dict.fromkeys(("build", "doctor", "bench"), "device"),
}
STOP_SIGNALS = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM"}
# Allocations between garbage collections. It exceeds what the imports of `generate` allocate and never free.
GC_THRESHOLD = 200_000
# Defaults for `generate`. Its worker threads occupy every core, so BLAS threads would only busy-wait, and
# Arrow's default allocator would retain 20 MB.
GENERATE_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
# Defaults for the commands that load PyTorch: idle OpenMP and OpenBLAS threads sleep instead of spinning,
# which beside other processes would multiply the CPU time. The timeout is log2 of the cycles that they spin.
TRAINING_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "12"}
# Arrow loads its cloud file systems, 12 MB, unless they are marked as absent. `generate` opens local files.
CLOUD_MODULES = ("pyarrow._azurefs", "pyarrow._gcsfs", "pyarrow._s3fs")


def build_app(commands: Iterable[str] = COMMANDS) -> "typer.Typer":
    import typer

    from tsdiff_edge.cli.help import GroupedCommand, ProgramGroup

    app = typer.Typer(
        cls=ProgramGroup,
        help="Train a diffusion model on sensor data, export it, and generate from it without torch.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def show_version(requested: bool) -> None:
        if requested:
            print(f"tsdiff-edge {VERSION}")
            raise typer.Exit

    option = typer.Option(
        "--version", callback=show_version, is_eager=True, help="Show the version and exit."
    )

    @app.callback()  # without a callback, Typer makes a single command the top-level program
    def handle_global_options(version: Annotated[bool, option] = False) -> None:
        pass

    for name in commands:
        command = getattr(import_module(f"{__name__}.{COMMANDS[name]}"), name)
        app.command(cls=GroupedCommand, short_help=command.__doc__)(command)
    return app


class _StderrHandler(logging.Handler):
    """Looks stderr up per message, because a progress bar replaces it to keep messages above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


class _SignalHandler:
    """Raises KeyboardInterrupt on SIGINT and SIGTERM, so that both clean up, and records the signal."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._raise_interrupt)
        sys.unraisablehook = self._resend_dropped_interrupt

    def _raise_interrupt(self, number: int, _frame: object) -> NoReturn:
        self.received = signal.Signals(number)
        raise KeyboardInterrupt

    def _resend_dropped_interrupt(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Send the signal again if it was raised in a finaliser, where Python drops it. h5py runs many."""
        if self.received is None:
            sys.__unraisablehook__(unraisable)
        elif unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, signal.raise_signal, [self.received]).start()


def _tune_process_for_generation() -> None:
    gc.set_threshold(GC_THRESHOLD)
    for name, value in GENERATE_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    for name in CLOUD_MODULES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def main() -> None:
    log.addHandler(_StderrHandler())
    log.setLevel(logging.INFO)
    command_names = [name for name in sys.argv[1:2] if name in COMMANDS]
    if command_names in (["generate"], ["stream"], ["assess"]):
        _tune_process_for_generation()
    elif command_names in (["train"], ["export"], ["evaluate"]):
        gc.set_threshold(GC_THRESHOLD)
        for name, value in TRAINING_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
    signal_handler = _SignalHandler()
    try:
        build_app(command_names or COMMANDS)(prog_name="tsdiff-edge")
    except BaseException as error:
        # A library that is interrupted in an import or a write can raise anything.
        if signal_handler.received:
            log.warning(f"Stopped by {STOP_SIGNALS[signal_handler.received]}.")
            sys.exit(128 + signal_handler.received)
        if isinstance(error, TsdiffError | OSError | MemoryError):
            sys.exit(f"Error: {str(error) or 'out of memory'}")
        raise
    finally:
        # Skip the garbage collections at exit. Triton needs them, or it reports its objects as leaks.
        if "torch" not in sys.modules:
            gc.freeze()
