"""`tsdiff_edge.train`."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from tsdiff_edge.data.load import load_with_settings
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.running import mark_running
from tsdiff_edge.data.split import find_validation_starts
from tsdiff_edge.data.summary import describe_columns, format_column_summary
from tsdiff_edge.devices import choose_device, fork_random_state
from tsdiff_edge.estimators.running import infer_hi_from_failures
from tsdiff_edge.finetuning.alignment import align_to_model
from tsdiff_edge.finetuning.parent import load_parent
from tsdiff_edge.finetuning.prepare import inherit_settings, prepare_finetuning
from tsdiff_edge.formatting import format_count, format_rate
from tsdiff_edge.keywords import with_data_keywords
from tsdiff_edge.recipes.selection import resolve_settings
from tsdiff_edge.settings import Settings, keywords_to_changes, load_settings, read_config
from tsdiff_edge.training.optimizer import DivergedError
from tsdiff_edge.training.prepare import prepare_run
from tsdiff_edge.training.process_group import join_process_group
from tsdiff_edge.training.resume import (
    apply_resumed_settings,
    load_resumable_run,
    resolve_resumed_settings,
    strip_directories,
)
from tsdiff_edge.training.run import Run
from tsdiff_edge.training.run_directory import check_run_output, is_run_directory, lock_run_directory
from tsdiff_edge.training.threads import use_worker_threads
from tsdiff_edge.training.trainer import Trainer
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables.names import format_list
from tsdiff_runtime.progress import log
from tsdiff_runtime.schedules import find_hi_index

MAX_UNSAVED_PREPARATION_SECONDS = 5  # a run that took longer to read and fit is saved before it trains


@with_data_keywords
def train(
    data: Any = None,
    out: str | Path = "runs/default",
    *,
    config: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    window: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    start_from: str | Path | None = None,
    resume: bool = False,
    device: str = "auto",
    force: bool = False,
    **reading: Any,
) -> Path:
    """Train a model, and return its run directory. Under torchrun, all processes call this together.

    Args:
        data: Anything that `load_recordings` takes. None is the built-in simulator.
        config: A preset's name, or a YAML file.
        settings: Changes to single keys, as in `{"training.batch": 64}`.
        window: Rows in a window.
        minutes: A time limit, instead of a number of updates.
        start_from: A run directory or a bundle to fine-tune.
        resume: Continue from the checkpoint in `out`.
        device: auto, cpu or cuda.
        force: Replace `out` if it exists.
        **reading: Keys of the settings' data section, as in `run_column="batch"` or `conditions=["load"]`.
    """
    out, torch_device = Path(out), choose_device(device)
    shortcuts = {"data.window": window, "training.minutes": minutes, "training.seed": seed}
    changes = {**(settings or {}), **{key: value for key, value in shortcuts.items() if value is not None}}
    changes |= keywords_to_changes(reading)
    unsaved_since = time.monotonic()
    with fork_random_state(torch_device), join_process_group(torch_device) as group, ExitStack() as stack:
        if group.size == 1:  # threads would reorder the collective operations of several processes
            stack.enter_context(use_worker_threads(torch_device))
        with group.synchronize_exit():
            if group.is_leader:
                stack.enter_context(lock_run_directory(out))
                # With data given, a job script can pass --resume on its first start too.
                if resume and (is_run_directory(out) or data is None):
                    run = _resume_run(out, data, config, changes)
                    if start_from is not None and run.parent is None:
                        raise TsdiffError(f"{out} was not started with --from. Choose another --out.")
                else:
                    check_run_output(out, force)
                    run = _start_run(out, data, config, changes, start_from, torch_device)
                if (batch_size := run.settings.training.batch) < group.size:
                    raise TsdiffError(
                        f"training.batch is {batch_size}, expected at least the {group.size} processes."
                    )
                # A finished run's sampling settings may have changed, and other processes load the directory.
                is_slow = time.monotonic() - unsaved_since > MAX_UNSAVED_PREPARATION_SECONDS
                if run.is_saved or group.size > 1 or is_slow:
                    run.save(force)
                    unsaved_since = time.monotonic()
        with group.synchronize_exit():
            if not group.is_leader:
                run = Run.load(out)
        if run.progress.finished:
            log.info(f"{out} is already trained. To train it further, raise training.updates or --minutes.")
            return out
        processes = f", {group.size} processes" if group.size > 1 else ""
        log.info(
            f"Training on {run.metadata.schema.source}: {_summarize_data(run)} "
            f"Device: {torch_device.type}{processes}."
        )
        log.info(run.record.format_text())
        try:
            Trainer(run, torch_device, group, force).train(unsaved_since)
        except DivergedError:
            if run.is_saved:
                log.warning(
                    f"{out} keeps its checkpoint of update {run.progress.updates}. "
                    "Continue it with --resume, or replace it with --force."
                )
            raise
        _log_result(run)
    return out


def _start_run(
    out: Path,
    data: Any,
    config: str | Path | None,
    changes: Mapping[str, Any],
    start_from: str | Path | None,
    device: torch.device,
) -> Run:
    if start_from is None:
        recordings = infer_hi_from_failures(_read_data(data, load_settings(config).with_changes(changes)))
        settings, alternative = map(strip_directories, resolve_settings(recordings, config, changes))
        return prepare_run(recordings, settings, out, alternative=alternative)
    if data is None:
        raise TsdiffError(
            "--from needs the new machine's DATA. To continue a run on the same data, use --resume."
        )
    if out.resolve() == Path(start_from).resolve():
        raise TsdiffError(f"--from reads {start_from}, so the new run needs another --out.")
    parent = load_parent(Path(start_from), device)
    settings = inherit_settings(parent, {} if config is None else read_config(config), changes)
    return prepare_finetuning(parent, _read_data(data, settings), strip_directories(settings), out)


def _resume_run(out: Path, data: Any, config: str | Path | None, changes: Mapping[str, Any]) -> Run:
    run = load_resumable_run(out)
    settings = resolve_resumed_settings(run, config, changes)
    if data is not None and not _matches_run(load_with_settings(data, settings.data), run):
        raise TsdiffError(
            f"{out} was started on other data ({run.metadata.schema.source}). Resume it without DATA."
        )
    apply_resumed_settings(run, settings)
    return run


def _read_data(data: Any, settings: Settings) -> Recordings:
    recordings = load_with_settings(data, settings.data)
    if data is not None:
        summary = format_column_summary(describe_columns(recordings), recordings.notes)
        log.info(f"Read {recordings.schema.source}:\n{summary}")
    return recordings


def _matches_run(data: Recordings, run: Run) -> bool:
    """Return whether `data` is what `run` was started on."""
    stored = run.real_data
    if run.parent:  # the run has its parent's column order, and may have additional classes
        data = align_to_model(data, run.metadata, assumes_running=bool(stored.is_running.all()))
    stored = mark_running(stored, stored.running_units)  # removes the inferred hi
    arrays = ("values", "regimes", "bounds")
    return (
        all(np.array_equal(getattr(data, name), getattr(stored, name)) for name in arrays)
        and np.array_equal(data.conditions, stored.conditions, equal_nan=True)
        and data.schema.condition_names == stored.schema.condition_names
        and data.schema.regimes == stored.schema.regimes
        and all(
            actual
            == replace(
                expected,
                classes=expected.classes[: len(actual.classes)],
                heading=actual.heading,
                normal_class=actual.normal_class,
            )
            for actual, expected in zip(data.schema.conditions, stored.schema.conditions, strict=True)
        )
    )


def _summarize_data(run: Run) -> str:
    data, window, schema = run.real_data, run.metadata.window, run.metadata.schema
    training_mask = run.training_mask[: len(data.values)]
    validation_count = len(find_validation_starts(data, training_mask, window))
    parts = [
        f"{format_count(len(data), 'recording')}, {len(data.values):,} rows, "
        + format_count(len(schema.channels), "channel"),
        *([format_rate(schema.sample_rate)] if schema.sample_rate else []),
        f"conditions: {', '.join(schema.condition_names) or 'none, so no wear or class can be requested'}",
        *([f"{len(schema.regimes)} regimes"] if schema.regimes else []),
        f"{len(data.starts(window, training_mask)):,} windows of {window} rows",
        f"{validation_count:,} more held out" if validation_count else "none held out",
    ]
    if data.running_units:
        parts.append(_summarize_running_units(data))
    if short_count := np.count_nonzero(np.diff(data.bounds) < window):
        parts.append(f"{short_count} recordings are shorter than a window and give none")
    return "; ".join(parts) + "."


def _summarize_running_units(data: Recordings) -> str:
    last_hi = dict(
        zip(data.units, data.conditions[data.bounds[1:] - 1, find_hi_index(data.schema)], strict=True)
    )
    units = [f"{unit} (hi {last_hi[unit]:.2f})" for unit in data.running_units if unit in last_hi]
    return f"still running: {format_list(units)}"


def _log_result(run: Run) -> None:
    progress = run.progress
    for name, (update, _) in progress.early_stops.items():
        log.info(f"The {name} stopped early: its validation loss no longer fell at update {update}.")
    if progress.teacher_update < progress.updates and not progress.early_stops:
        log.info(f"Kept the weights of update {progress.teacher_update}: later ones overfitted.")
    log.info(f"Wrote {run.path}: {progress.updates:,} updates in {progress.seconds:.0f} s.")
