"""Distil students of several step counts, evaluate them against the teacher, and choose one."""

import math
import time
from dataclasses import dataclass

import torch

from tsdiff_edge.evaluation.quick_check import QuickCheck, QuickScores
from tsdiff_edge.models.diffusion import DiffusionModel
from tsdiff_edge.recipes.base import PROGRESSIVE
from tsdiff_edge.training.run import Run
from tsdiff_edge.training.teacher import TeacherBackend, get_reference_sampling
from tsdiff_export.distillation import distil_progressively, distil_student
from tsdiff_export.onnx_export import export_sampler
from tsdiff_export.student import STEP_COUNTS, Student
from tsdiff_runtime.backends import Backend
from tsdiff_runtime.backends.cpu import CpuBackend
from tsdiff_runtime.bundle.manifest import KnownAnswer
from tsdiff_runtime.bundle.recipe import RecipeRecord
from tsdiff_runtime.engines.autoregressive.decoder.interface import BlockDecoder
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.generator import Generator
from tsdiff_runtime.progress import format_table, log, track_phase

PROGRESSIVE_STEP_COUNTS = (4, 2, 1)
# How much worse than its teacher a student may score. The discriminator's standard error is about 0.01.
ACCURACY_MARGIN, ROUGHNESS_MARGIN = 0.025, 0.02
MIN_DISTILLATION_SECONDS = 1.0
TABLE_HEADER = (
    "sampler",
    "discriminator (0.5 is chance)",
    "roughness ÷ real",
    "copying",
    "windows/s",
    "s to distil",
)

ScoreTable = dict[str, dict[str, float | None]]  # by sampler and measure


@dataclass(frozen=True)
class Measurement:
    scores: QuickScores
    windows_per_second: float

    def compute_deficit(self, teacher: "Measurement") -> float:
        """Return the worst score difference from `teacher`, in margins. At most 1 is equal quality."""
        scores, reference = self.scores, teacher.scores
        roughness = (abs(scores.roughness - 1) - abs(reference.roughness - 1)) / ROUGHNESS_MARGIN
        if scores.accuracy is None or reference.accuracy is None:
            return roughness
        return max(roughness, (scores.accuracy - max(reference.accuracy, 0.5)) / ACCURACY_MARGIN)

    def to_row(self, seconds_to_distil: int | None) -> dict[str, float | None]:
        """The keys are stored in the bundle's manifest."""
        return {
            "judge": self.scores.accuracy,
            "roughness": self.scores.roughness,
            "copying": self.scores.copied_fraction,
            "windows_per_second": round(self.windows_per_second),
            "seconds_to_distil": seconds_to_distil,
        }


@dataclass(frozen=True)
class StudentCandidate:
    student: Student
    record: RecipeRecord  # with what the recipe fitted to this student
    graph: bytes
    known_answer: KnownAnswer
    measurement: Measurement
    deficit: float
    distillation_seconds: float

    @property
    def has_copies(self) -> bool:
        return self.measurement.scores.has_copies


class StepSearch:
    """`deadline` is a `time.monotonic()`. One student is always distilled and exported, however late."""

    def __init__(
        self,
        run: Run,
        teacher: DiffusionModel,
        device: torch.device,
        deadline: float | None,
        decode: BlockDecoder | None,
    ) -> None:
        self._run, self._teacher, self._decode = run, teacher.to(device), decode
        self._deadline = deadline
        self._candidates: list[StudentCandidate] = []
        self._check = QuickCheck(run.data, run.training_mask, run.metadata.window)
        self._reference: Measurement | None = None  # the teacher's, unless the deadline passed before it

    def choose_student(self, steps: int | None) -> tuple[StudentCandidate, ScoreTable]:
        """Return the fastest student of the teacher's quality, or else the closest, and all scores."""
        if self._run.record.distillation.method == PROGRESSIVE:
            self._search_decreasing_steps((steps,) if steps else PROGRESSIVE_STEP_COUNTS)
        else:
            self._search_increasing_steps([steps] if steps else list(STEP_COUNTS))
        scores = {"teacher": self._reference.to_row(None)} if self._reference else {}
        scores |= {
            candidate.student.name: candidate.measurement.to_row(round(candidate.distillation_seconds))
            for candidate in self._candidates
        }
        log.info(format_table(TABLE_HEADER, [[name, *row.values()] for name, row in scores.items()]))
        eligible = [candidate for candidate in self._candidates if not candidate.has_copies]
        if not eligible:
            raise TsdiffError(
                "Every student copies training windows, so no bundle was written. "
                "Train on more data, for fewer updates, or with a shorter --window."
            )
        best = min(eligible, key=lambda candidate: (max(candidate.deficit, 1), candidate.student.steps))
        if best.deficit > 1:
            log.warning("This student scores worse than its teacher. More --minutes or --steps may help.")
        return best, scores

    def _search_decreasing_steps(self, step_counts: tuple[int, ...]) -> None:
        start_time = time.monotonic()
        for student in distil_progressively(self._run, self._teacher, step_counts, self._allocate_seconds(1)):
            self._add_candidate(student, start_time)
            if self._would_miss_deadline(start_time):
                break
            start_time = time.monotonic()
        if all(candidate.has_copies for candidate in self._candidates):
            log.warning("The network has memorised training windows, so it is left out. It needs more data.")
            self._add_candidate(Student.from_prior(self._teacher), time.monotonic())

    def _search_increasing_steps(self, step_counts: list[int]) -> None:
        previous_deficit = math.inf
        while step_counts:
            # An attempt takes most of the remaining time, since the first is usually also the last.
            start_time, seconds = time.monotonic(), self._allocate_seconds(0.6 if step_counts[1:] else 0.9)
            student = distil_student(
                self._run, self._teacher, step_counts[0], seconds, allows_narrow=not self._candidates
            )
            candidate = self._add_candidate(student, start_time)
            if self._reference is None or self._would_miss_deadline(start_time):
                break
            if student.is_narrow and (candidate.deficit > 1 or candidate.has_copies):
                continue  # with the same step count, at the teacher's size
            # If only the student copies, more steps bring it closer to the teacher.
            if not candidate.has_copies or self._reference.scores.has_copies:
                if not 1 < candidate.deficit < previous_deficit:  # good enough, or doubling did not help
                    break
                previous_deficit = candidate.deficit
            del step_counts[0]

    def _allocate_seconds(self, fraction: float) -> float | None:
        """Return `fraction` of the time until the deadline, or None if there is no deadline."""
        if self._deadline is None:
            return None
        return max(fraction * (self._deadline - time.monotonic()), MIN_DISTILLATION_SECONDS)

    def _would_miss_deadline(self, start_time: float) -> bool:
        """Return whether a candidate with a quarter of the last one's distillation would miss the deadline.

        The last one began at `start_time`. Export and evaluation are assumed to take as long again.
        """
        now = time.monotonic()
        expected_seconds = now - start_time - 0.75 * self._candidates[-1].distillation_seconds
        return self._deadline is not None and now + expected_seconds > self._deadline

    def _add_candidate(self, student: Student, start_time: float) -> StudentCandidate:
        run = self._run
        with track_phase(f"Exporting the {student.name}"):
            student.output_filter = run.recipe.fit_output_filter(
                run, student.model.stages, student.generate_scaled
            )
            seconds = time.monotonic() - start_time
            graph, answer = export_sampler(student.cpu(), run.metadata)
        if self._reference is None:
            self._evaluate_teacher()
        with track_phase(f"Evaluating the {student.name}"):
            measurement = self._measure_sampler(CpuBackend(run.metadata, graph), self._reference is not None)
        deficit = measurement.compute_deficit(self._reference) if self._reference else 0
        self._candidates.append(
            StudentCandidate(student, run.record, graph, answer, measurement, deficit, seconds)
        )
        return self._candidates[-1]

    def _evaluate_teacher(self) -> None:
        """After the deadline there is no choice of students, so only the check for copies is still needed."""
        if self._deadline is not None and time.monotonic() > self._deadline:
            log.warning(
                "--minutes has elapsed, so the student is checked for copies but not compared with its "
                "teacher or by a discriminator. Run `tsdiff-edge evaluate` before you rely on it."
            )
            return
        backend = TeacherBackend(self._teacher, get_reference_sampling(self._teacher), self._teacher.device)
        with track_phase("Evaluating the teacher"):
            self._reference = self._measure_sampler(backend, discriminates=True)

    def _measure_sampler(self, backend: Backend, discriminates: bool) -> Measurement:
        """All samplers get the same noise, so their differences are not sampling error."""
        start_time, generator = (
            time.perf_counter(),
            Generator(self._run.metadata, backend, "", decode=self._decode),
        )
        values = generator.sample_windows(self._check.conditions, self._check.regimes, seed=0)
        rate = len(values) / (time.perf_counter() - start_time)
        return Measurement(self._check.score_windows(values, discriminates), rate)
