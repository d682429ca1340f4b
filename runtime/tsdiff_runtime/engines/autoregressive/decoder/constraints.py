"""Translate a model's rules to the kernel's constraint tables.

The engine enforces afterwards whatever these forms cannot express: see `rule_repair` and `meters`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tsdiff_runtime.bundle.autoregressive import QuantizedColumn
from tsdiff_runtime.bundle.metadata import REGIME, ModelMetadata
from tsdiff_runtime.engines.autoregressive.kernel import layout
from tsdiff_runtime.engines.autoregressive.kernel.layout import (
    COVARIATE,
    CURRENT_ROW,
    PREVIOUS_ROW,
    UNBOUNDED,
)
from tsdiff_runtime.engines.autoregressive.quantization import dequantize_values, quantize_values
from tsdiff_runtime.inputs import InputEncoder
from tsdiff_runtime.rules import ClassLabel, Exclusive, Function, Limits, Meter, Order, Rule, Tie

TOLERANCE_FRACTION = 0.8  # of a rule's tolerance, which leaves a margin for float32 and for rounding


class FormulaTerm(NamedTuple):
    """The fields of `layout.TERM`."""

    source: int
    column: int  # or the index of a covariate
    weight: float = 1.0


class Formula(NamedTuple):
    constant: float
    terms: Sequence[FormulaTerm] = ()
    form: int = layout.SUM
    knots: Sequence[tuple[float, float]] = ()


class Constraint(NamedTuple):
    """See `layout.CONSTRAINT`. `rule` gives the classes to which it applies."""

    kind: int
    formula: Formula
    rule: Rule | None = None
    sign: int = 0
    is_strict: bool = False
    tolerance: float = 0.0
    off: float = 0.0
    on: float = 0.0


class ConstraintBuilder:
    """Fills the fields of the `table` of `layout.COLUMN` that refer to levels, constraints and restarts."""

    def __init__(self, metadata: ModelMetadata, table: np.ndarray, max_level_steps: np.ndarray) -> None:
        assert metadata.plant is not None
        self._metadata, self._columns, self._table = metadata, metadata.plant.columns, table
        self._encoder = InputEncoder(metadata)
        self._bounds: list[list[Constraint]] = [[] for _ in self._columns]
        self._formulas: dict[int, Constraint] = {}
        self._ties: dict[int, Constraint] = {}
        self._max_level_steps = max_level_steps.tolist()
        table["restart"], table["ceiling"], table["formula"] = np.inf, np.inf, -1
        indices = {
            column.name: index for index, column in enumerate(self._columns) if column.role == "channel"
        }
        for rule in metadata.rules:
            if set(rule.channels) <= indices.keys():
                self._add_rule(rule, *(indices[name] for name in rule.channels))

    def build_tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `constraints`, `terms` and `constants` of `layout.Tables`."""
        records, terms, constants = list[tuple[float, ...]](), list[FormulaTerm](), list[float]()
        for index, (column, row) in enumerate(zip(self._columns, self._table, strict=True)):
            row["first_level"], row["level_count"] = len(constants), len(column.levels)
            row["first_constraint"] = len(records)
            constants += column.levels
            for kind, formula, rule, *parameters in self._list_constraints(index):
                if kind == layout.DETERMINED:
                    row["formula"] = len(records)
                labels = [] if rule is None else [rule.only_class] if rule.only_class else rule.exempt_classes
                first_term, stop_term = len(terms), len(terms) + len(formula.terms)
                terms += [*formula.terms, *map(self._build_class_test, labels)]
                # A curve has at least one segment.
                knots = [*formula.knots, *((x + 1, y) for x, y in formula.knots if len(formula.knots) == 1)]
                spans = first_term, stop_term, len(constants), len(knots), len(terms)
                is_only_class = bool(rule and rule.only_class)
                records.append((kind, *parameters, formula.form, formula.constant, *spans, is_only_class))
                constants += [knot[axis] for axis in (0, 1) for knot in knots]
            row["stop_constraint"] = len(records)
        return (
            np.array(records, layout.CONSTRAINT),
            np.array([tuple(term) for term in terms], layout.TERM),
            np.array(constants, np.float64),
        )

    def _list_constraints(self, index: int) -> list[Constraint]:
        """Return those of one column, in ascending priority."""
        column, max_step, constraints = self._columns[index], self._max_level_steps[index], []
        # Adjacent levels are one quantized step apart, however far apart they are physically.
        if (np.diff(column.levels) > max_step).any():
            previous = [FormulaTerm(PREVIOUS_ROW, index)]
            constraints += [
                Constraint(layout.BOUND, Formula(-s * max_step, previous), sign=s) for s in (1, -1)
            ]

        def get_priority(bound: Constraint) -> int:
            """A bound from a sampled column overrides one from a later, observed column."""
            is_from_later = any(term.column > index for term in bound.formula.terms)
            return 0 if is_from_later else 1 + (bound.sign < 0)

        bounds = sorted(self._bounds[index], key=get_priority)
        return [*constraints, *filter(None, [self._formulas.get(index), *bounds, self._ties.get(index)])]

    def _add_rule(self, rule: Rule, index: int, *others: int) -> None:
        column, sources = self._columns[index], [self._columns[other] for other in others]
        is_determined = all(other < index for other in others) and not rule.only_class
        if isinstance(rule, Meter) and not (column.initial_totals or rule.is_scoped):
            self._table["restart"][index] = (
                -UNBOUNDED if rule.restart is None else _quantize(column, rule.restart)
            )
            if rule.restart is not None and rule.ceiling is not None and not column.levels:
                self._table["ceiling"][index] = _quantize(column, rule.ceiling)
        elif any(source.initial_totals or source.period for source in sources):
            return
        elif isinstance(rule, Meter):
            if column.initial_totals and rule.rate and is_determined:
                rate = FormulaTerm(PREVIOUS_ROW if rule.lag else CURRENT_ROW, others[0], rule.factor)
                self._add_formula(rule, index, Formula(column.origin, [rate]))
        elif column.initial_totals or column.period:
            return
        elif isinstance(rule, Tie) and is_determined:
            self._add_tie(rule, index, others[0])
        elif any(source.blank is not None for source in (column, *sources)):
            return
        elif isinstance(rule, Limits) and rule.is_scoped:  # unscoped limits are part of the column's range
            for sign, limit in ((1, rule.low), (-1, rule.high)):
                if limit is not None:
                    self._bounds[index].append(
                        Constraint(layout.BOUND, Formula(_snap(column, limit)), rule, sign)
                    )
        elif isinstance(rule, Order):
            # The earlier column is bounded too, where the later one is observed.
            for bounded, other, sign in ((others[0], index, 1), (index, others[0], -1)):
                if self._columns[other].levels or not self._columns[bounded].levels:
                    formula = Formula(0, [FormulaTerm(CURRENT_ROW, other)])
                    self._bounds[bounded].append(Constraint(layout.BOUND, formula, rule, sign, rule.strict))
        elif isinstance(rule, Exclusive):
            self._add_exclusive(rule, sorted([index, *others]))
        elif isinstance(rule, Function) and is_determined:
            self._add_function(rule, index, others)

    def _add_formula(self, rule: Meter | Function, index: int, formula: Formula) -> None:
        tolerance = max(TOLERANCE_FRACTION * rule.tolerance / self._columns[index].step - 0.5, 0)
        self._formulas[index] = Constraint(layout.DETERMINED, formula, rule, tolerance=tolerance)

    def _add_function(self, rule: Function, index: int, inputs: Sequence[int]) -> None:
        weights = (1.0,) if rule.knots else rule.powers or rule.weights
        terms = [FormulaTerm(CURRENT_ROW, *pair) for pair in zip(inputs, weights, strict=True)]
        form = layout.CURVE if rule.knots else layout.PRODUCT if rule.powers else layout.SUM
        formula = Formula(0 if rule.knots else rule.constant, terms, form, rule.knots)
        if self._columns[index].levels:
            margin = TOLERANCE_FRACTION * rule.tolerance
            self._bounds[index] += [
                Constraint(layout.BOUND, formula, rule, s, tolerance=margin) for s in (1, -1)
            ]
        else:
            self._add_formula(rule, index, formula)

    def _add_tie(self, rule: Tie, index: int, status_index: int) -> None:
        column, status = self._columns[index], self._columns[status_index]
        if (off := column.blank if rule.blank else _quantize(column, 0.0)) is None:
            return
        on = column.floor if column.blank == off else off + (1 if off < self._table["high"][index] else -1)
        status_off = _quantize(status, rule.off)
        physical_off = (
            status.levels[int(status_off)] if status.levels else status.origin + status.step * status_off
        )
        formula = Formula(-physical_off, [FormulaTerm(CURRENT_ROW, status_index)])
        tolerance = 0 if status.levels else status.step / 2
        self._ties[index] = Constraint(layout.TIE, formula, rule, tolerance=tolerance, off=off, on=on)

    def _add_exclusive(self, rule: Exclusive, indices: Sequence[int]) -> None:
        """Switch a flag off if an earlier one is on. With `one_hot`, switch the last on if none is."""
        levels = [self._columns[index].levels for index in indices]
        if any(len(pair) != 2 or pair[0] or not pair[1] for pair in levels):
            return
        for position in range(1, len(indices)):
            index, on = indices[position], levels[position][1]
            terms = [FormulaTerm(CURRENT_ROW, indices[i], -on / levels[i][1]) for i in range(position)]
            self._bounds[index] += [
                Constraint(layout.BOUND, Formula(on, terms), rule, sign, tolerance=on / 2)
                for sign in ((-1, 1) if rule.one_hot and index == indices[-1] else (-1,))
            ]

    def _build_class_test(self, label: ClassLabel) -> FormulaTerm:
        """Return a term that equals its weight on the rows of a class: its column, or else its feature."""
        (name, class_name), schema = label, self._metadata.schema
        classes = {condition.name: condition.classes for condition in schema.conditions} | {
            REGIME: schema.regimes
        }
        class_index = classes[name].index(class_name)
        for index, column in enumerate(self._columns):
            if column.role != "channel" and column.name == name:
                return FormulaTerm(CURRENT_ROW, index, class_index)
        return FormulaTerm(
            COVARIATE, self._encoder.get_feature_index(schema.condition_names.index(name)) + class_index
        )


def _quantize(column: QuantizedColumn, value: float) -> float:
    return float(quantize_values(column, np.array(value)))


def _snap(column: QuantizedColumn, value: float) -> float:
    """Return the physical value of `column` that is nearest to `value`."""
    return float(dequantize_values(column, np.array(_quantize(column, value))))
