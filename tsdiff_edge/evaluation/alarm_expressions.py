"""Parse an alarm condition such as "temp > 80 and flow < 2". It is interpreted, never run as code."""

import ast
import keyword
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.rules.sample import get_blank_sentinels
from tsdiff_runtime.bundle.metadata import Channel, Condition, Schema
from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.io.tables.precision import to_float64

MAX_LENGTH = 1000  # characters; it bounds the depth of the tree
EXAMPLE = '"temp > 80 and flow < 2"'
COMPARISONS = {
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
ARITHMETIC = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide}
NUMBER_PATTERN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"

Operand = Callable[[Recordings], Any]  # returns a scalar or a (row,) array


@dataclass(frozen=True)
class Alarm:
    name: str
    find_active_rows: Callable[[Recordings], np.ndarray]  # returns a (row,) mask


def parse_alarm(text: Any, schema: Schema) -> Alarm:
    """Return the alarm for `text`, which compares channels and numeric conditions of `schema`."""
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise TsdiffError(
            f"--alarm is {text!r:.60}, expected up to {MAX_LENGTH} characters such as {EXAMPLE}."
        )
    parser = _AlarmParser(text.strip(), schema)
    condition = parser.parse_condition(parser.parse_tree())
    if not parser.has_columns:
        raise parser.build_error("names no channel")

    def find_active_rows(data: Recordings) -> np.ndarray:
        with np.errstate(all="ignore"):
            return condition(data)

    return Alarm(text.strip(), find_active_rows)


class _AlarmParser:
    def __init__(self, text: str, schema: Schema) -> None:
        self._text, self._schema, self.has_columns = text, schema, False
        self._columns: dict[str, int] = {}  # spelling → index among the channels, then the conditions
        entries: list[Channel | Condition] = [*schema.channels, *schema.conditions]
        for index, channel in enumerate(schema.channels):
            for brackets in ("[]", "()") if channel.unit else ():
                self._columns[f"{channel.name} {brackets[0]}{channel.unit}{brackets[1]}"] = index
        numeric = [(i, entry) for i, entry in enumerate(entries) if not getattr(entry, "classes", ())]
        self._columns |= {entry.heading: index for index, entry in numeric if entry.heading}
        self._columns |= {entry.name: index for index, entry in numeric}
        self._names = [entry.name for _, entry in numeric]
        self._placeholders: dict[str, str] = {}  # identifier → spelling

    def parse_tree(self) -> ast.expr:
        """Return the syntax tree, in which an identifier stands for each name, however it is spelled."""
        bare_names = [
            name
            for name in sorted(self._columns, key=len, reverse=True)
            if not (re.fullmatch(NUMBER_PATTERN, name) or keyword.iskeyword(name))
        ]
        alternatives = "|".join(map(re.escape, bare_names)) or "(?!)"
        pattern = (
            rf"(?<![\w.])(?P<bare>{alternatives})(?![\w.])|(?P<quote>[`'\"])(?P<quoted>.*?)(?P=quote)"
            r"|\b(?P<operator>(?i:and|or|not|abs))\b|(?P<unknown>(?<![\w.])[^\W\d]\w*)|[#\s]"
        )

        def replace_token(match: re.Match[str]) -> str:
            if (name := match["bare"] or match["quoted"] or match["unknown"]) is not None:
                identifier = f"column_{len(self._placeholders)}"
                if name not in self._columns:
                    raise self.build_error(f"has the unknown name '{name}'", lists_names=True)
                self._placeholders[identifier] = name
                return identifier
            # A comment would hide the rest of the text, so "#" becomes a syntax error.
            return (match["operator"] or ("$" if match[0] == "#" else " ")).lower()

        try:
            return ast.parse(re.sub(pattern, replace_token, self._text).strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self.build_error("cannot be parsed") from None

    def parse_condition(self, node: ast.expr) -> Operand:
        match node:
            case ast.BoolOp(op, values):
                parts = [self.parse_condition(value) for value in values]
                combine = np.logical_and if isinstance(op, ast.And) else np.logical_or
                return lambda data: reduce(combine, (part(data) for part in parts))
            case ast.UnaryOp(ast.Not(), operand):
                inner = self.parse_condition(operand)
                return lambda data: np.logical_not(inner(data))
            case ast.Compare(left, ops, others) if all(type(op) in COMPARISONS for op in ops):
                terms = [self._parse_number(term) for term in (left, *others)]
                tests = list(zip((COMPARISONS[type(op)] for op in ops), terms, terms[1:], strict=False))
                return lambda data: reduce(np.logical_and, (test(a(data), b(data)) for test, a, b in tests))
        raise self.build_error("has a part that is not a comparison")

    def _parse_number(self, node: ast.expr, depth: int = 0) -> Operand:
        match node if depth < 100 else None:
            case ast.Constant(int() | float() as value) if abs(value) < 1e300:
                return lambda _: float(value)
            case ast.Name(identifier) if identifier in self._placeholders:
                self.has_columns, index = True, self._columns[self._placeholders[identifier]]
                return lambda data: _read_column(data, index)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
                sign, inner = -1 if isinstance(op, ast.USub) else 1, self._parse_number(operand, depth + 1)
                return lambda data: sign * inner(data)
            case ast.Call(ast.Name("abs"), [operand], []):
                inner = self._parse_number(operand, depth + 1)
                return lambda data: np.abs(inner(data))
            case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
                first, second = (self._parse_number(side, depth + 1) for side in (left, right))
                return lambda data: ARITHMETIC[type(op)](first(data), second(data))
        raise self.build_error("has a term other than channels, numbers, + - * / and abs()")

    def build_error(self, cause: str, lists_names: bool = False) -> TsdiffError:
        hint = (
            f"The names are: {', '.join(self._names)}. Write numbers without their units."
            if lists_names
            else f"Expected comparisons with > >= < <= == or !=, joined by and, or and not, as in {EXAMPLE}."
        )
        return TsdiffError(f"--alarm {self._text!r} {cause}. {hint}")


def _read_column(data: Recordings, index: int) -> np.ndarray:
    """Return the (row,) decimal values of a channel, NaN where blank, or of the condition after them."""
    if index >= data.values.shape[1]:
        return to_float64(data.conditions[:, index - data.values.shape[1]])
    values = data.values[:, index]
    is_blank = values == get_blank_sentinels(data.schema).astype(values.dtype)[index]
    return np.where(is_blank, np.nan, to_float64(values))
