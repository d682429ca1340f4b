"""`tsdiff_export.export`: choose a student, and write the bundle."""

import math
import time
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from tsdiff_edge.devices import choose_device, fork_random_state, seed_torch
from tsdiff_edge.evaluation.condition_check import log_conditioning_verdict
from tsdiff_edge.recipes.base import Artifacts
from tsdiff_edge.training.run import Run
from tsdiff_edge.training.threads import use_worker_threads
from tsdiff_export.step_search import ScoreTable, StepSearch, StudentCandidate
from tsdiff_export.student import STEP_COUNTS
from tsdiff_export.trt import Fp16Error, benchmark_engine, export_fp16_sampler
from tsdiff_export.writer import write_bundle
from tsdiff_runtime.backends.cpu import CpuBackend
from tsdiff_runtime.bundle.manifest import ASSESSMENT, Precision
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.files import check_output, lock_directory
from tsdiff_runtime.progress import log, track_phase
from tsdiff_runtime.version import VERSION

CHANGEABLE_KEYS = ("distillation.", "sampling.guidance")


def export(
    run: str | Path = "runs/default",
    out: str | Path = "model.tsdiff",
    *,
    trt: bool = False,
    steps: int | None = None,
    minutes: float | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    force: bool = False,
) -> Path:
    """Distil a run directory's model into a bundle, and return the bundle's path.

    Args:
        trt: Add an FP16 graph for TensorRT.
        steps: 1, 2, 4 or 8. By default, the fewest that keep the trained model's quality.
        minutes: A time limit. One student is always exported and checked, even if that takes longer.
        settings: Changes to the `distillation` keys or `sampling.guidance`.
        device: auto, cpu or cuda.
        force: Replace `out` if it exists.
    """
    out, torch_device = Path(out), choose_device(device)
    if steps not in (None, *STEP_COUNTS):
        raise TsdiffError(f"--steps is {steps}, expected 1, 2, 4 or 8.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise TsdiffError(f"--minutes is {minutes:g}, expected a number above 0.")
    deadline = None if minutes is None else time.monotonic() + 60 * minutes
    check_output(out, force)
    # With the lock, a concurrent export fails before its work.
    with fork_random_state(torch_device), lock_directory(out), use_worker_threads(torch_device):
        trained = _load_run(run, settings or {})
        log.info(
            f"Exporting {run}, trained on {trained.metadata.schema.source}. Device: {torch_device.type}."
        )
        teacher = trained.build_teacher()
        artifacts = trained.recipe.export_artifacts(trained, teacher)
        seed_torch(trained.settings.training.seed, torch_device)
        best, scores = StepSearch(trained, teacher, torch_device, deadline, artifacts.decode).choose_student(
            steps
        )
        _write_candidate(out, trained, best, artifacts, scores, trt, force)
    if deadline is None or time.monotonic() < deadline:
        log_conditioning_verdict(out, trained.data, trained.training_mask)
    if trt:
        benchmark_engine(out)
    if (quality := best.measurement.scores).is_distinguishable:
        log.warning(
            f"A discriminator tells this model's windows from real ones {quality.accuracy:.0%} of the time, "
            "where chance is 50%. Run `tsdiff-edge evaluate` to see what differs before you rely on them."
        )
    return out


def _load_run(path: str | Path, changes: Mapping[str, Any]) -> Run:
    run = Run.load(path)
    run.require_finished()
    settings = run.settings.with_changes(changes)
    if fixed_keys := [
        key for key in settings.find_differences(run.settings) if not key.startswith(CHANGEABLE_KEYS)
    ]:
        raise TsdiffError(
            f"export cannot change {', '.join(fixed_keys)}: only distillation.* and sampling.guidance."
        )
    run.change_settings(settings)
    return run


def _write_candidate(
    out: Path,
    run: Run,
    candidate: StudentCandidate,
    artifacts: Artifacts,
    scores: ScoreTable,
    trt: bool,
    force: bool,
) -> None:
    graphs: dict[Precision, bytes] = {"fp32": candidate.graph}
    provenance: dict[str, Any] = {
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "tsdiff_edge": VERSION,
        "torch": str(torch.__version__),
        "teacher_sha256": run.compute_teacher_sha256(),
        "settings": run.settings.to_dict(),
    }
    if trt:
        try:
            with track_phase("Exporting the FP16 graph"):
                graphs["fp16"], provenance["fp16_error"] = export_fp16_sampler(
                    candidate.student, run.metadata, candidate.known_answer
                )
        except Fp16Error as error:
            log.warning(f"{error} The bundle holds only FP32, from which TensorRT will build its engine.")
    with track_phase("Assembling the bundle"):
        members = artifacts.serialize(CpuBackend(run.metadata, candidate.graph))
        if assessment_model := run.fit_assessment_model():
            members[ASSESSMENT] = assessment_model.to_bytes()
        write_bundle(
            out,
            run.metadata,
            graphs,
            candidate.known_answer,
            members,
            recipe=candidate.record,
            steps=candidate.student.steps,
            scores=scores,
            provenance=provenance,
            force=force,
        )
    log.info(f"Wrote {out}: {candidate.student.name}, {out.stat().st_size / 1e6:.2f} MB.")
