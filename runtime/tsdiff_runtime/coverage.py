"""Notes on the parts of a request that the training data does not cover, although it can be generated."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.dates import SECONDS_PER_DAY, get_month_indices, to_local_seconds
from tsdiff_runtime.engines.capabilities import get_capabilities

MONTH_NAMES = "January February March April May June July August September October November December"
YEAR_DAYS = 366


def describe_long_episodes(
    metadata: ModelMetadata, row_counts: Mapping[tuple[int, int], int]
) -> Iterator[str]:
    """Yield a note for every class, other than a normal one, that is requested for longer than it lasted.

    `row_counts` maps (condition index, class index) to the requested number of consecutive rows.
    """
    for (index, class_index), row_count in row_counts.items():
        condition = metadata.schema.conditions[index]
        name, longest_rows = condition.classes[class_index], metadata.longest_episodes.get(condition.name)
        if (
            longest_rows
            and name != condition.normal_class
            and row_count > (longest := longest_rows[class_index])
        ):
            yield (
                f"{condition.name}={name} never lasted over {longest:,} row{'s' * (longest != 1)} in the "
                "training data, and is requested for longer. Its later rows are an extrapolation."
            )


def describe_unseen_months(
    metadata: ModelMetadata, start_times: np.ndarray, row_count: int, timezone: str
) -> Iterator[str]:
    """Yield a note if `row_count` rows from any of the timestamps `start_times` reach an unseen month."""
    rate = metadata.schema.sample_rate
    if not (metadata.trained_months and rate and get_capabilities(metadata).timetable_hours):
        return
    offsets = (np.arange(YEAR_DAYS) * SECONDS_PER_DAY).clip(max=(row_count - 1) / rate)
    seconds = to_local_seconds(np.unique(start_times), timezone)[:, None] + np.unique(offsets)
    if unseen := sorted(set(np.unique(get_month_indices(seconds)).tolist()) - set(metadata.trained_months)):
        yield (
            f"The training data has rows in {_format_months(metadata.trained_months)}, and none in "
            f"{_format_months(unseen)}. The results do not show the season of those dates."
        )


def _format_months(indices: Iterable[int]) -> str:
    return ", ".join(MONTH_NAMES.split()[index] for index in indices)
