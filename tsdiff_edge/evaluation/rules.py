"""The rate at which generated rows violate every rule of the real data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tsdiff_edge.data.rules import compute_violation_rates, find_rules
from tsdiff_edge.data.rules.sample import mask_blanks
from tsdiff_edge.evaluation.alignment import RealData
from tsdiff_edge.evaluation.comparison import GENERATED, REAL, RECORDINGS, Comparison
from tsdiff_runtime.bundle.metadata import ModelMetadata
from tsdiff_runtime.engines.capabilities import get_capabilities
from tsdiff_runtime.rule_scope import find_applicable_rows
from tsdiff_runtime.rules import Meter, Rule, split_channels


@dataclass(frozen=True)
class RuleCheck:
    rule: Rule
    violation_rates: dict[str, float]  # by column of the comparison; the real rows are the held-out ones
    # For a meter, generated / real mean increment, since one that stands still violates no rule.
    increment_ratio: float | None


def select_rules(metadata: ModelMetadata | None, real: RealData) -> tuple[Rule, ...]:
    """Return the model's rules or, if the generator stores none, those of its training rows."""
    if metadata and (metadata.rules or metadata.dropped_rules):
        return metadata.rules
    return find_rules(real.data, real.training_mask if real.training_mask.any() else ~real.is_test)


def find_meters(rules: Sequence[Rule], metadata: ModelMetadata | None) -> list[str]:
    """Return the names of the channels whose totals never restart, and so outgrow the real ones."""
    meters = [rule.channel for rule in rules if isinstance(rule, Meter) and rule.restart is None]
    return meters + [column.name for column in (get_capabilities(metadata).meters if metadata else ())]


def check_rules(rules: tuple[Rule, ...], comparison: Comparison, real: RealData) -> list[RuleCheck]:
    schema, rates = real.data.schema, [dict[str, float]() for _ in rules]
    for column, values in comparison.physical_values.items():
        windows = comparison.recording_windows if column == RECORDINGS else comparison.generated
        assert windows is not None
        channels = split_channels(mask_blanks(values, schema), schema.channel_names)
        last_regimes = None if windows.regimes is None else windows.regimes[:, -1]
        for rule, rule_rates in zip(rules, rates, strict=True):
            violations = rule.find_violations(channels)
            if rule.is_scoped:  # a window's classes are known on its last row only
                violations = violations[
                    find_applicable_rows(rule, schema, windows.conditions, last_regimes), -1
                ]
            rule_rates[column] = float(violations.sum() / max(violations.size, 1))
    if real.training_mask.any() and not real.training_mask.all():
        for rule_rates, rate in zip(
            rates, compute_violation_rates(rules, real.data, ~real.training_mask), strict=True
        ):
            rule_rates[REAL] = float(rate)
    return [
        RuleCheck(rule, rule_rates, _compute_increment_ratio(rule, comparison))
        for rule, rule_rates in zip(rules, rates, strict=True)
    ]


def _compute_increment_ratio(rule: Rule, comparison: Comparison) -> float | None:
    if not isinstance(rule, Meter) or (pair := comparison.pairs.get(GENERATED)) is None:
        return None
    channel = comparison.reference.data.schema.channel_names.index(rule.channel)
    real, generated = (
        np.diff(comparison.reference.to_physical(sample.values, sample.regimes)[..., channel]).clip(0).mean()
        for sample in (pair.real, pair.other)
    )
    return float(generated / real) if real else None
