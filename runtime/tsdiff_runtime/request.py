"""The generation request. The keywords of `Generator`'s methods and the options of `generate` follow from it.

NumPy is not imported, so that the command line can show its help without it.
"""

import re
from collections.abc import Collection, Mapping
from inspect import signature
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, get_args

from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.flags import Flag

if TYPE_CHECKING:
    from tsdiff_runtime.dates import StartTime
    from tsdiff_runtime.origin import ResultKind

# A class, a number, a range as "a:b" or (a, b), or an array. With None, the condition is drawn.
ConditionValue = str | float | Collection[Any] | None

DEFAULT_COUNTS = {"windows": 256, "lives": 100, "batches": 20}  # otherwise 1
MAX_INTEGER = 10**15
KIND_GROUP = "What to generate (windows, by default)"
COUNT_HELP = "How many; by default 256 windows, 100 lives, 20 batches, or else 1."
INJECT_HELP = (
    "Add a modelled fault, as outer:order=3.585,rpm=1797 or drift:channel=temp,size=4; repeatable. "
    "Kinds: outer, inner, ball, cage, imbalance, misalignment, looseness, gear; "
    "bias, drift, gain, stuck, dropout, noise, spike."
)


class GenerationRequest:
    """What to generate: windows, unless an argument selects another kind of result.

    Args:
        n: The number of results, or of draws for every real recording. By default 256 windows, 100 lives,
            20 batches, or else 1.
        hi: Health, from 1 (new) to 0 (failed). Like any condition, it may be a `(first, last)` range, or
            an array with one value per window or per row of a recording.
        length: Generate continuous recordings of this many rows.
        onset: The row, from 0, at which the requested fault class begins. Earlier rows have the normal class.
        lives: Generate whole units, from new to failed.
        batches: Generate whole batches or machine cycles.
        continue_from: Real recordings, of which to forecast the next `length` rows.
        fill: Real recordings, of which to impute the missing values.
        start: The date of every result's first row, or "now".
        inject: Modelled faults: "drift:channel=temp,size=4", a mapping with a "kind", or a list of these.
        seed: By default a fresh one is drawn and recorded.
        shard: `(i, parts)` generates only the i-th slice of the results. It needs a `seed`.
        extrapolate: Allow conditions that training never saw.
        conditions: Conditions by name, for names that cannot be keywords.
        **named: Conditions as keywords, such as `fault="inner"`.
    """

    # In `Annotated`, a type after the `Flag` is the one that the command line passes.
    def __init__(
        self,
        n: Annotated[int | None, Flag("-n --count", "", KIND_GROUP, COUNT_HELP)] = None,
        *,
        hi: Annotated[
            ConditionValue,
            Flag("--hi", "", "Conditions", "Health, 1 (new) to 0 (failed), or a range: 0.2:0.8."),
            str | None,
        ] = None,
        length: Annotated[
            int | None,
            Flag(
                "--length",
                "",
                KIND_GROUP,
                "Continuous recordings of this many rows, along which a range moves.",
            ),
        ] = None,
        onset: Annotated[
            int | None,
            Flag(
                "--onset", "ROW", "Conditions", "The normal class before this row, then the requested fault."
            ),
        ] = None,
        lives: Annotated[bool, Flag("--lives", "", KIND_GROUP, "Whole units, from new to failed.")] = False,
        batches: Annotated[
            bool, Flag("--batches", "", KIND_GROUP, "Whole batches or machine cycles, from start to end.")
        ] = False,
        continue_from: Annotated[
            Any,
            Flag("--continue-from", "FILE", KIND_GROUP, "Forecast a real CSV or HDF5 recording."),
            str | None,
        ] = None,
        fill: Annotated[
            Any,
            Flag("--fill", "FILE", KIND_GROUP, "Impute a real CSV or HDF5 recording's missing values."),
            str | None,
        ] = None,
        start: Annotated[
            "StartTime | None",
            Flag(
                "--start",
                "DATE",
                "Conditions",
                "Date the rows from 2027-03-01T06:00, in the plant's zone, or now.",
            ),
            str | None,
        ] = None,
        inject: Annotated[
            Any, Flag("--inject", "KIND[:KEY=VALUE,...]", "Conditions", INJECT_HELP), list[str] | None
        ] = None,
        seed: Annotated[
            int | None, Flag("--seed", "", "Conditions", "By default a fresh one is drawn and recorded.")
        ] = None,
        shard: Annotated[
            tuple[int, int] | str | None,
            Flag("--shard", "I/N", "Output", "Write part I (from 0) of N, for `merge`. Needs --seed."),
            str | None,
        ] = None,
        extrapolate: Annotated[
            bool, Flag("--extrapolate", "", "Conditions", "Allow conditions that training never saw.")
        ] = False,
        conditions: Annotated[
            Mapping[str, ConditionValue] | None,
            Flag("--condition", "NAME=VALUE", "Conditions", "A class, number or range; repeatable."),
            list[str] | None,
        ] = None,
        **named: Any,
    ) -> None:
        self.kind = _select_kind(length, lives, batches, continue_from, fill)
        self.count = DEFAULT_COUNTS.get(self.kind, 1) if n is None else require_positive_integer(n, "-n")
        self.length = None if length is None else require_positive_integer(length, "--length")
        self.onset = None if onset is None else _parse_onset(onset, self.kind)
        self.source = continue_from if fill is None else fill
        self.conditions = {**(conditions or {}), **({} if hi is None else {"hi": hi}), **named}
        self.start, self.inject, self.seed, self.extrapolate = start, inject, seed, extrapolate
        self.shard = None if shard is None else parse_shard(shard)
        if self.shard and seed is None:
            raise TsdiffError(
                "--shard needs --seed, the same for every part, so that they form one data set."
            )

    def select_indices(self, total_count: int) -> range:
        """Return the indices of this shard among `total_count` results. Shard sizes differ by at most one."""
        index, shard_count = self.shard or (0, 1)
        if shard_count > total_count:
            raise TsdiffError(
                f"-n is the total of all shards, and {total_count} is too few for {shard_count} of them."
            )
        return range(total_count * index // shard_count, total_count * (index + 1) // shard_count)


def list_flags() -> dict[str, tuple[Flag, Any]]:
    """Return every keyword's command-line option and the type of that option's value."""
    parameters = signature(GenerationRequest).parameters
    declarations = {name: get_args(parameter.annotation) for name, parameter in parameters.items()}
    return {name: (args[1], args[2] if args[2:] else args[0]) for name, args in declarations.items() if args}


def require_positive_integer(number: Any, name: str) -> int:
    if not isinstance(number, int | Integral) or not 1 <= int(number) <= MAX_INTEGER:
        raise TsdiffError(
            f"{name} must be a whole number of at least 1 and at most {MAX_INTEGER:,}, not {number}."
        )
    return int(number)


def parse_shard(shard: Any) -> tuple[int, int]:
    """Return (index, shard count) from "I/N" or a pair of integers."""
    if isinstance(shard, str):
        if not (match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)):
            raise TsdiffError(f"--shard takes I/N, such as 0/4 for the first of four parts, not '{shard}'.")
        shard = int(match[1]), int(match[2])
    if not (
        isinstance(shard, Collection) and len(shard) == 2 and all(isinstance(n, Integral) for n in shard)
    ):
        raise TsdiffError(f"A shard is two whole numbers, such as (0, 4) for the first of four, not {shard}.")
    index, shard_count = map(int, shard)
    if not 0 <= index < shard_count:
        raise TsdiffError(f"There is no shard {index}/{shard_count}: in I/N, I runs from 0 to N − 1.")
    return index, shard_count


def _parse_onset(onset: Any, kind: "ResultKind") -> int:
    if isinstance(onset, bool) or not isinstance(onset, Integral) or not 0 <= int(onset) <= MAX_INTEGER:
        raise TsdiffError(f"--onset is {onset}, expected a row number from 0 to {MAX_INTEGER:,}.")
    if kind == "windows":
        raise TsdiffError("--onset needs a continuous recording: give its rows with --length.")
    if kind == "filled":
        raise TsdiffError("--fill keeps the file's own course, so --onset does not apply.")
    return int(onset)


def _select_kind(
    length: int | None, lives: bool, batches: bool, continue_from: Any, fill: Any
) -> "ResultKind":
    selected: dict[ResultKind, bool] = {
        "lives": lives,
        "batches": batches,
        "continued": continue_from is not None,
        "filled": fill is not None,
    }
    kinds = [kind for kind, is_selected in selected.items() if is_selected]
    if len(kinds) > 1:
        raise TsdiffError("Give only one of --lives, --batches, --continue-from and --fill.")
    if length is not None and (lives or batches or fill is not None):
        reason = "--fill keeps the file's length" if fill is not None else f"--{kinds[0]} draws every length"
        raise TsdiffError(f"{reason}, so --length does not apply.")
    return kinds[0] if kinds else "windows" if length is None else "recordings"
