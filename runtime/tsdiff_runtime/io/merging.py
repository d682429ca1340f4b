"""Merge the shards of one data set."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tsdiff_runtime import dates
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.generated import attach_model, open_generated
from tsdiff_runtime.io.writers import CMAPSS_SUFFIX, STDOUT, check_destination, write_blocks
from tsdiff_runtime.io.writers.layout import OutputLayout
from tsdiff_runtime.origin import Origin
from tsdiff_runtime.results import RESULT_LABELS
from tsdiff_runtime.windows import Windows

MAX_LISTED_GAPS = 5


class _ShardFile(NamedTuple):
    path: Path
    origin: Origin
    layout: OutputLayout


def merge(
    parts: Iterable[str | Path] | str | Path,
    out: str | Path,
    *,
    force: bool = False,
    progress: Callable[[float], object] | None = None,
    model: str | Path | None = None,
) -> Origin:
    """Stream shards into one file, and return its origin. A single complete file is converted.

    Args:
        parts: The shards, in any order.
        out: A path in any format that `generate` writes.
        force: Replace `out` if it exists.
        progress: Called with the fraction written.
        model: The bundle that generated the shards. Only C-MAPSS text needs it, for the constant columns. By
            default it is searched for beside the shards and in the working directory.
    """
    out, paths = Path(out), [Path(part) for part in ([parts] if isinstance(parts, str | Path) else parts)]
    check_destination(out, force)
    if not paths:
        raise TsdiffError("There are no parts to merge.")
    shards: list[_ShardFile] = []
    metadata = None
    for path in paths:
        # Opened one at a time, and again for reading, since the shards may exceed the limit on open files.
        with open_generated(path) as file:
            metadata = metadata or file.origin.metadata  # equal in all shards, so one copy is kept
            shards.append(_ShardFile(path, replace(file.origin, metadata=None), file.layout))
        if out != STDOUT and out.exists() and out.samefile(path):
            raise TsdiffError(f"{out} is one of the parts. Choose another --out.")
        _check_same_data_set(shards[-1], shards[0])
    shards.sort(key=lambda shard: shard.layout.indices.start)
    _check_coverage(shards)

    backends = sorted({name for shard in shards for name in shard.origin.backend.split("+")})
    origin = replace(shards[0].origin, backend="+".join(backends), metadata=metadata)
    if model or out.suffix.lower() == CMAPSS_SUFFIX:
        origin = attach_model(origin, model, paths[0])
    layout = OutputLayout(
        range(origin.request.count),
        max(shard.layout.row_count for shard in shards),
        shards[0].layout.per_row_conditions,
        **{
            name: np.concatenate([getattr(shard.layout, name) for shard in shards])
            for name in ("lengths", *RESULT_LABELS)
            if getattr(shards[0].layout, name) is not None
        },
    )
    with closing(_iterate_blocks(shards)) as blocks:
        write_blocks(out, origin, layout, blocks, force, progress)
    return origin


def _iterate_blocks(shards: Sequence[_ShardFile]) -> Generator[Windows, None, None]:
    for shard in shards:
        with open_generated(shard.path) as file:
            if (file.origin, file.layout.indices) != (shard.origin, shard.layout.indices):
                raise TsdiffError(f"{shard.path} was replaced during the merge. Merge again.")
            yield from file.iterate_blocks()


def _describe_data_set(shard: _ShardFile) -> dict[str, object]:
    """Return the properties that all shards of a data set have in common, by their names in messages."""
    origin, request = shard.origin, shard.origin.request

    def format_pairs(pairs: dict[str, str]) -> str:
        return ", ".join(f"{name}={value}" for name, value in sorted(pairs.items())) or "none"

    return {
        "model": origin.model_sha256,
        "seed": origin.seed,
        "kind": origin.kind,
        "conditions": format_pairs(request.conditions),
        "options": format_pairs(request.options),
        "--start": "none" if origin.start is None else dates.format_timestamp(origin.start, origin.timezone),
        "labels": ", ".join(shard.layout.get_result_labels(slice(0))) or "none",
        "-n": request.count,
        "rows": shard.layout.row_count if shard.layout.lengths is None else "unequal",
    }


def _check_same_data_set(shard: _ShardFile, first: _ShardFile) -> None:
    expected = _describe_data_set(first)
    for name, value in _describe_data_set(shard).items():
        if value != expected[name]:
            raise TsdiffError(
                f"{shard.path} and {first.path} are not parts of one data set. They differ in {name}: "
                f"{value} against {expected[name]}."
            )


def _check_coverage(shards: Sequence[_ShardFile]) -> None:
    """Raise TsdiffError unless the sorted `shards` hold every result exactly once."""
    for previous, shard in pairwise(shards):
        if shard.layout.indices.start < previous.layout.indices.stop:
            raise TsdiffError(
                f"{previous.path} and {shard.path} overlap: both hold window {shard.layout.indices.start}. "
                "Give each part once, and only parts with the same N in --shard I/N."
            )
    result_count = shards[0].origin.request.count
    stops = [0, *(shard.layout.indices.stop for shard in shards)]
    starts = [*(shard.layout.indices.start for shard in shards), result_count]
    locations = [f"before {shards[0].path}", *(f"after {shard.path}" for shard in shards)]
    gaps = [
        f"{stop} to {start - 1} ({location})"
        for stop, start, location in zip(stops, starts, locations, strict=True)
        if stop != start
    ]
    if gaps:
        remainder = f", and {len(gaps) - MAX_LISTED_GAPS} more gaps" * (len(gaps) > MAX_LISTED_GAPS)
        raise TsdiffError(
            f"Of the {result_count} windows, these are missing: {', '.join(gaps[:MAX_LISTED_GAPS])}"
            f"{remainder}. Add their parts."
        )
