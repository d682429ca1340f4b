"""The `inspect` command."""

import io
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from tsdiff_edge.cli.common import JsonOption, SetOption, print_json
from tsdiff_edge.cli.data_options import with_data_options
from tsdiff_edge.formatting import format_rate
from tsdiff_runtime.bundle.recipe import RecipeRecord
from tsdiff_runtime.progress import format_table

if TYPE_CHECKING:
    from tsdiff_edge.cli.descriptions import Description

MAX_LISTED_LEVELS = 16
SECTION_KEYS = (
    "kind",
    "path",
    "channels",
    "conditions",
    "regimes",
    "hi_levels",
    "scores",
    "recipe",
    "columns",
    "notes",
    "rules",
    "plant",
    "generation",
)


@with_data_options
def inspect(
    paths: Annotated[
        list[Path], typer.Argument(help="Data files, a run directory, a bundle or a generated file.")
    ],
    overrides: SetOption = None,
    as_json: JsonOption = False,
    **data_options: Any,
) -> None:
    """Describe what a file or directory holds."""
    from tsdiff_edge.cli.descriptions import describe_paths

    description = describe_paths(paths, data_options, overrides)
    if as_json:
        print_json(description)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # names and units may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    print(f"{', '.join(map(str, paths))}: {description['kind']}")
    for key, value in description.items():
        if key not in SECTION_KEYS and value is not None:
            print(f"  {key.replace('_', ' ')}: {_format_value(key, value)}")
    if "columns" in description:
        from tsdiff_edge.data.summary import format_column_summary

        print(f"\nColumns:\n{format_column_summary(description['columns'], description['notes'])}")
    if "model_sha256" in description:  # a generated file has only its schema
        rows = [
            [entry["name"], ", ".join(entry["classes"]) or "a number", entry["definition"]]
            for entry in description["conditions"]
        ]
        print(
            f"\nConditions:\n{format_table(['condition', 'values', 'definition'], rows)}"
            if rows
            else "\nNo conditions."
        )
        rows = [[channel["name"], channel["unit"]] for channel in description["channels"]]
        print(f"\nChannels:\n{format_table(['channel', 'unit'], rows)}")
        return
    conditioned = description["conditions"] or description["regimes"]
    print("\nConditions:" if conditioned else "\nNo conditions, so no wear or class can be requested.")
    for condition in description["conditions"]:
        values = ", ".join(condition.get("classes", ())) or "{:g} to {:g}".format(*condition["range"])
        print(
            f"  {condition['name']}: {values}"
            + (f"; the normal class is {condition['normal_class']}" if condition.get("normal_class") else "")
            + (f"; {condition['definition']}" if condition["definition"] else "")
        )
    if description["regimes"]:
        print(
            "  regime, on each row: "
            + ", ".join(f"{name} ({fraction:.0%})" for name, fraction in description["regimes"].items())
        )
    if "generation" in description:
        print("\nHow its rows are generated:", *description["generation"], sep="\n  ")
    print(f"\n{_format_channel_table(description)}")
    if description["rules"]:
        print("\nRules that the real rows obey, each with its name for data.drop_rules:")
        print("\n".join(f"  {text}  [{label}]" for label, text in description["rules"].items()))
    if description.get("recipe"):
        print(f"\n{msgspec.convert(description['recipe'], RecipeRecord).format_text()}")
    if description.get("scores"):
        measures = list(dict.fromkeys(name for row in description["scores"].values() for name in row))
        rows = [[name, *(row.get(key) for key in measures)] for name, row in description["scores"].items()]
        print(f"\nMeasured at export:\n{format_table(['sampler', *measures], rows)}")


def _format_value(key: str, value: Any) -> str:
    if key == "sample_rate":
        return format_rate(value)
    if key == "window":
        return f"{value} rows"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_channel_table(description: "Description") -> str:
    levels = description["hi_levels"]
    rows = [
        [
            channel["name"],
            channel["unit"],
            _format_resolution(channel["levels"], channel["resolution"]),
            *(
                _format_mean_and_deviation(level["mean"][index], level["deviation"][index])
                for level in levels
            ),
        ]
        for index, channel in enumerate(description["channels"])
    ]
    title = "Channels"
    if levels:
        regime = (
            f" in regime {max(description['regimes'], key=description['regimes'].get)}"
            if description["regimes"]
            else ""
        )
        title += f", with the real data's mean ± standard deviation against hi{regime}"
    header = ["channel", "unit", "resolution", *(f"hi {level['hi']:g}" for level in levels)]
    return f"{title}:\n{format_table(header, rows)}"


def _format_resolution(levels: Sequence[float], step: float) -> str:
    if len(levels) > MAX_LISTED_LEVELS:
        return f"{len(levels)} uneven steps"
    if levels:
        return "only " + ", ".join(f"{level:g}" for level in levels)
    return f"{step:g}" if step else "continuous"


def _format_mean_and_deviation(mean: float, deviation: float) -> str:
    if not deviation:
        return f"{mean:g}"
    decimals = max(0, 1 - math.floor(math.log10(deviation)))
    return f"{mean:.{decimals}f} ± {deviation:.{decimals}f}"
