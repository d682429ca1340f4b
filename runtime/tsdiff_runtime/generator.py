"""Load a model and generate from it."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from inspect import Parameter, cleandoc, signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, get_args

import numpy as np

from tsdiff_runtime.backends import Backend, open_backend
from tsdiff_runtime.bundle.manifest import Bundle
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.conditions import ConditionSampler
from tsdiff_runtime.dates import StartTime
from tsdiff_runtime.engines.autoregressive.decoder.interface import BlockDecoder
from tsdiff_runtime.engines.base import SequenceEngine
from tsdiff_runtime.engines.bundles import check_bundle, open_decoder, read_series_model
from tsdiff_runtime.engines.selection import create_engine
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.job import Job, generate_blocks
from tsdiff_runtime.origin import Origin
from tsdiff_runtime.planning import Planner
from tsdiff_runtime.progress import log
from tsdiff_runtime.request import ConditionValue, GenerationRequest, require_positive_integer
from tsdiff_runtime.windows import Windows

if TYPE_CHECKING:  # imported on use, so that plain windows start quickly
    from tsdiff_runtime.assessment.model import AssessmentModel
    from tsdiff_runtime.assessment.result import Assessment
    from tsdiff_runtime.engines.gaussian.model import SeriesModel
    from tsdiff_runtime.injection.injector import FaultInjector
    from tsdiff_runtime.injection.stream import Stream

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def _forwards_to(
    target: Callable[Arguments, object],
) -> Callable[[Callable[..., Returned]], Callable[Concatenate[Any, Arguments], Returned]]:
    """Decorate a method that passes `*args, **keywords` to `target`, so that editors and `help` list them."""

    def decorate(method: Any) -> Any:
        variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        parameters = [p for p in signature(method).parameters.values() if p.kind not in variadic]
        for parameter in signature(target).parameters.values():  # without the command line's annotations
            parameters.append(parameter.replace(annotation=(*get_args(parameter.annotation), Any)[0]))
        method.__signature__ = signature(method).replace(parameters=sorted(parameters, key=lambda p: p.kind))
        method.__doc__ = cleandoc(method.__doc__ or "") + "\n\n" + cleandoc(target.__doc__ or "")
        return method

    return decorate


def _forwards_after_path_to(
    target: Callable[Arguments, object],
) -> Callable[[Callable[..., Returned]], Callable[Concatenate[Any, str | Path, Arguments], Returned]]:
    """As `_forwards_to`, for a method whose first argument is a path."""
    return _forwards_to(target)  # type: ignore[arg-type]


class Generator:
    """A loaded model.

    Conditions are keywords (`hi=0.5`, `hi=(0.2, 0.8)`, `fault="inner"`) or, for any name, entries of the
    `conditions` mapping. An unspecified one is drawn as it occurs in training with the specified ones.
    Result i depends only on the model, the request, the seed and i.
    """

    def __init__(
        self,
        metadata: ModelMetadata,
        backend: Backend,
        model_sha256: str,
        series: "Callable[[], SeriesModel] | None" = None,
        decode: BlockDecoder | None = None,
        reopen: "Callable[[], Generator] | None" = None,
        load_assessment: "Callable[[], AssessmentModel | None]" = lambda: None,
    ) -> None:
        """`series` and `decode` go to `create_engine`. `reopen` is pickled, since a back end cannot be."""
        self.backend, self.model_sha256, self._reopen = backend, model_sha256, reopen
        self.engine = create_engine(metadata, backend, series, decode)
        self._load_assessment = lru_cache(load_assessment)
        self._parse_conditions = partial(_parse_conditions, self.engine)
        # A loop that requests one window at a time would spend a tenth of its time parsing the same values.
        self._parse_cached_conditions = lru_cache(maxsize=16, typed=True)(self._parse_conditions)
        self._logged_notes: set[str] = set()

    @classmethod
    def load(cls, path: str | Path = "model.tsdiff", backend: str = "auto") -> "Generator":
        """Open a bundle. `backend` is auto, cpu, cuda or tensorrt."""
        return cls.of_bundle(Bundle.read(path), backend)

    @classmethod
    def of_bundle(cls, bundle: Bundle, backend: Backend | str = "auto") -> "Generator":
        """Return a generator for `bundle` on `backend`, which is a name or a `Backend` instance."""
        check_bundle(bundle)
        reopen = None
        if isinstance(backend, str):
            reopen, backend = partial(cls.of_bundle, bundle, backend), open_backend(bundle, backend)
        decode = open_decoder(bundle, backend)
        series, assessment = partial(read_series_model, bundle), partial(_read_assessment_model, bundle)
        return cls(bundle.manifest.card, backend, bundle.sha256, series, decode, reopen, assessment)

    @property
    def metadata(self) -> ModelMetadata:
        return self.engine.metadata

    @property
    def knows_lifetimes(self) -> bool:
        """Whether hi declined along the training recordings, so that the model can generate `lives`."""
        return self.engine.knows_lifetimes

    @_forwards_to(GenerationRequest)
    def generate(self, *args: Any, **keywords: Any) -> Windows:
        """Return the results in memory. The arguments are those of `GenerationRequest`."""
        return self.create_job(*args, **keywords).collect_windows()

    @_forwards_after_path_to(GenerationRequest)
    def write(
        self,
        path: str | Path,
        *args: Any,
        force: bool = False,
        progress: Callable[[float], object] | None = None,
        **keywords: Any,
    ) -> Origin:
        """Write the results to `path`, whose suffix selects the format, and return their `Origin`.

        `force` replaces an existing file, and `progress` is called with the fraction written. The other
        arguments are those of `GenerationRequest`.
        """
        job = self.create_job(*args, **keywords)
        job.write(path, force, progress)
        return job.origin

    @_forwards_to(GenerationRequest)
    def create_job(self, *args: Any, **keywords: Any) -> Job:
        """Check a request and return its job, which has generated nothing yet."""
        planner, injector = self._plan_request(GenerationRequest(*args, **keywords))
        parts = planner.origin, planner.layout, generate_blocks(planner)
        return Job(*parts) if injector is None else Job(*injector.wrap_job(*parts))

    def stream(
        self,
        rows: int | None = None,
        *,
        hi: float | None = None,
        onset: int | None = None,
        continue_from: Any = None,
        start: StartTime | None = None,
        inject: Any = None,
        seed: int | None = None,
        extrapolate: bool = False,
        conditions: Mapping[str, ConditionValue] | None = None,
        **named: Any,
    ) -> "Stream":
        """Return an endless iterator of blocks of `rows` rows, by default one window's. See its `change`."""
        from tsdiff_runtime.injection.stream import Stream
        from tsdiff_runtime.stream import RecordingStream

        block_rows = require_positive_integer(
            self.metadata.window if rows is None else rows, "A block's rows"
        )
        request = GenerationRequest(
            hi=hi,
            length=1,
            onset=onset,
            continue_from=continue_from,
            start=start,
            inject=inject,
            seed=seed,
            extrapolate=extrapolate,
            conditions={**(conditions or {}), **named},
        )
        planner, injector = self._plan_request(request, is_stream=True)
        return Stream(RecordingStream(planner, block_rows, self._log_notes), self.metadata, injector)

    def assess(self, data: Any) -> "Assessment":
        """Score real readings against the model, and return a row per window and a verdict per machine.

        `data` is a file, a DataFrame, `Windows` or an array, as for `fill`, or a list of files in order of
        time.
        """
        from tsdiff_runtime.assessment.assessor import assess_data

        return assess_data(data, self.metadata, self._load_assessment())

    def sample_windows(
        self, conditions: np.ndarray, regimes: np.ndarray | None, seed: int, start: int = 0
    ) -> np.ndarray:
        """Return one rounded window per row of (window, condition) values and (window, time) regime indices.

        Classes are indices and no range is checked: this is for matching real windows one to one.
        """
        return self.engine.sample_windows(conditions, regimes, seed, start)

    def close(self) -> None:
        self.backend.close()

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reopen is None:
            raise TypeError("A Generator on a custom back end cannot be pickled. Use Generator.load.")
        return self._reopen, (), self.model_sha256

    def __setstate__(self, model_sha256: str) -> None:
        if model_sha256 != self.model_sha256:
            raise TsdiffError("The run directory has changed since this generator was pickled.")

    def _plan_request(
        self, request: GenerationRequest, is_stream: bool = False
    ) -> "tuple[Planner, FaultInjector | None]":
        injector, values = None, request.conditions
        if request.inject is not None:
            from tsdiff_runtime.injection.injector import FaultInjector

            injector = FaultInjector(self.metadata, request.inject, values)
            values = injector.model_conditions
        is_hashable = all(isinstance(value, str | float | int) for value in values.values())
        parse = self._parse_cached_conditions if is_hashable else self._parse_conditions
        planner = Planner(
            self.engine, self.model_sha256, request, parse(request.extrapolate, **values), is_stream
        )
        self._log_notes(planner.list_notes())
        return planner, injector

    def _log_notes(self, notes: Iterable[str]) -> None:
        """Log each note only once, since requests often come in a loop."""
        for note in notes:
            if note not in self._logged_notes:
                self._logged_notes.add(note)
                log.warning(note)


def _read_assessment_model(bundle: Bundle) -> "AssessmentModel | None":
    from tsdiff_runtime.assessment.model import read_assessment_model

    return read_assessment_model(bundle)


def _parse_conditions(engine: SequenceEngine, extrapolate: bool, /, **values: Any) -> ConditionSampler:
    return ConditionSampler(engine.metadata, engine.encoder, values, extrapolate)
