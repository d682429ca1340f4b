"""Turn measures into verdicts. docs/reference/report.md gives the reason for each limit."""

from tsdiff_edge.evaluation.comparison import Comparison
from tsdiff_edge.evaluation.conditioning import ConditionError
from tsdiff_edge.evaluation.estimates import EstimateTable
from tsdiff_edge.evaluation.measures import Measurements
from tsdiff_edge.evaluation.rules import RuleCheck
from tsdiff_edge.evaluation.tags import TagComparison
from tsdiff_edge.evaluation.verdicts import realism, tasks
from tsdiff_edge.evaluation.verdicts.conditioning import assess_condition_errors
from tsdiff_edge.evaluation.verdicts.levels import Verdict, merge_verdicts

NO_PAIRS_MESSAGE = (
    "Too few real windows share the conditions and regimes of the generated ones. Evaluate more windows, "
    "drawn as in the real data, or the bundle itself."
)
FEW_WINDOWS_MESSAGE = "Under 10 windows can be compared. Give more generated ones, or more real data."
NO_LABELS_MESSAGE = "The windows carry no condition of the real data. Store it beside them, under its name."
NO_CONDITIONS_MESSAGE = "The data has no conditions, so there are no labels to check and no task to learn."


def decide_verdicts(
    comparison: Comparison,
    table: EstimateTable,
    measurements: Measurements,
    rules: list[RuleCheck],
    has_conditions: bool,
    condition_errors: list[ConditionError],
    tags: list[TagComparison],
) -> dict[str, Verdict]:
    """Return each topic's verdict. `has_conditions` refers to the real data, not to the generated windows."""
    schema = comparison.reference.data.schema
    unpaired_message = NO_PAIRS_MESSAGE if schema.conditions or schema.regimes else FEW_WINDOWS_MESSAGE
    unpaired = None if comparison.pairs else Verdict("unknown", unpaired_message)
    unlabelled = (
        None
        if schema.conditions
        else Verdict("unknown", NO_LABELS_MESSAGE if has_conditions else NO_CONDITIONS_MESSAGE)
    )
    conditioning = unlabelled or unpaired or tasks.assess_readback(comparison, table, measurements.readbacks)
    if moments := assess_condition_errors(condition_errors):
        # A learner also detects a class's waveform, which its moments do not show.
        is_misread = conditioning.level in ("warn", "fail")
        conditioning = merge_verdicts([moments, conditioning]) if is_misread else moments
    return {
        "fidelity": unpaired or realism.assess_fidelity(comparison, table, tags),
        "rules": realism.assess_rules(rules),
        "diversity": unpaired or realism.assess_diversity(table, tags),
        "conditioning": conditioning,
        "copying": realism.assess_copying(table),
        "usefulness": unlabelled
        or unpaired
        or tasks.assess_usefulness(comparison, table, measurements.usefulness),
    }
