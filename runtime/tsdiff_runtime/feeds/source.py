"""Generate the blocks of a streamed recording, with conditions that ramp over time."""

import re
from collections import abc
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from tsdiff_runtime.conditions import parse_endpoints
from tsdiff_runtime.data_settings import SECONDS_PER_UNIT
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.generator import Generator
from tsdiff_runtime.io.label_privacy import anonymize_labels
from tsdiff_runtime.request import require_positive_integer
from tsdiff_runtime.windows import Windows

RAMP_STEP_COUNT = 500


def parse_ramp_rows(duration: int | str, sample_rate: float) -> int:
    """Return `--over` in rows. It is a row count, or a duration such as "8h" at `sample_rate` Hz."""
    if not isinstance(duration, str):
        return require_positive_integer(duration, "--over")
    units = "|".join(SECONDS_PER_UNIT)
    if not (match := re.fullmatch(rf"\s*(\d{{1,15}}(?:\.\d+)?)\s*({units})\s*", duration)):
        raise TsdiffError(f"--over is '{duration}', expected rows or a duration such as 90s, 30min, 8h, 14d.")
    rows_per_unit = SECONDS_PER_UNIT[match[2]] * sample_rate if match[2] else 1
    return require_positive_integer(round(float(match[1]) * rows_per_unit), "--over, in rows,")


def generate_feed_blocks(
    generator: Generator,
    row_count: int | None,
    ramp_rows: int | None,
    block_size: int,
    conditions: Mapping[str, Any],
    **options: Any,
) -> abc.Generator[Windows, None, None]:
    """Validate the request, and return the consecutive blocks of one recording.

    With `row_count` and no `ramp_rows`, the rows are those of `generate --length`. Otherwise blocks have at
    most `block_size` rows, and a condition range moves to its end value in `ramp_rows` rows.
    """
    if row_count is not None and ramp_rows is None:
        return generator.create_job(1, length=row_count, conditions=conditions, **options).blocks
    if row_count is not None and isinstance(onset := options.get("onset"), int) and onset >= row_count:
        raise TsdiffError(f"--onset is {onset:,}, expected a row below --rows, {row_count:,}.")
    ranges = _find_ranges(generator, conditions)
    if ranges and ramp_rows is None:
        raise TsdiffError(
            f"The range of {next(iter(ranges))} needs a duration: give --over, as in --over 8h, or --rows."
        )
    if ramp_rows is not None and not ranges:
        raise TsdiffError("--over needs a condition with a range, such as --hi 1:0.")

    def interpolate_ranges(progress: float) -> dict[str, float]:
        return {name: first * (1 - progress) + last * progress for name, (first, last) in ranges.items()}

    if ramp_rows:
        block_size = min(block_size, max(1, ramp_rows // RAMP_STEP_COUNT))
        # An end value outside the trained range must fail now, not hours later.
        generator.stream(block_size, conditions={**conditions, **interpolate_ranges(1)}, **options)
    stream = generator.stream(block_size, conditions={**conditions, **interpolate_ranges(0)}, **options)

    def read_blocks() -> abc.Iterator[Windows]:
        current_step = 0
        for row in count(0, block_size) if row_count is None else range(0, row_count, block_size):
            step = min(row * RAMP_STEP_COUNT // max(ramp_rows - 1, 1), RAMP_STEP_COUNT) if ramp_rows else 0
            if step != current_step:
                stream.change(interpolate_ranges((current_step := step) / RAMP_STEP_COUNT))
            yield _truncate_block(next(stream), block_size if row_count is None else row_count - row)

    return anonymize_labels(generator.metadata, read_blocks())


def _find_ranges(generator: Generator, conditions: Mapping[str, Any]) -> dict[str, list[float]]:
    """Return [first, last] of the continuous conditions that are given as a range."""
    categorical = {condition.name for condition in generator.metadata.schema.conditions if condition.classes}
    return {
        name: endpoints
        for name, value in conditions.items()
        if name not in categorical
        and isinstance(value, str | list | tuple)
        and len(endpoints := parse_endpoints(value)) == 2
    }


def _truncate_block(block: Windows, row_count: int) -> Windows:
    conditions = {
        name: values[:, :row_count] if values.ndim == 2 else values
        for name, values in block.conditions.items()
    }
    return replace(block, values=block.values[:, :row_count], conditions=conditions)
