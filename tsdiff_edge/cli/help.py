"""The layout of --help: each command's options in groups, and its examples."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from tsdiff_edge.cli.parsing import use_plain_converters

PROGRAM = "tsdiff-edge"
EXAMPLES = {
    PROGRAM: ["train plant.csv", "export --trt", "generate --length 1000 --out week.csv", "train --help"],
    "train": [
        "train plant.csv --run-column pump --condition load",
        "train simulator:plant --out runs/plant",
        "train new_pump.csv --from runs/old_pump --out runs/new_pump",
    ],
    "export": ["export runs/plant --out plant.tsdiff --trt"],
    "generate": [
        "generate --hi 0.5 -n 1000 --out worn.h5",
        "generate --length 672 --start 2027-03-01T00:00 --out week.csv",
        "generate --fill inputs.csv -n 20 --out responses.csv",
    ],
    "stream": [
        "stream --rows 60 --speed inf",
        "stream --hi 1:0 --over 14d --to mqtt://localhost/synthetic/pump",
    ],
    "merge": ["merge part-0.h5 part-1.h5 --out all.csv"],
    "assess": ["assess today.csv --model plant.tsdiff", "assess days/*.csv --plot assessment.png --json"],
    "evaluate": ["evaluate model.tsdiff --real plant.csv --out report"],
    "inspect": ["inspect plant.csv --run-column pump", "inspect model.tsdiff"],
    "build": ["build model.tsdiff"],
    "doctor": ["doctor --json"],
    "bench": ["bench model.tsdiff --backend tensorrt"],
}


class ProgramGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return use_plain_converters(super().get_params(ctx))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(PROGRAM, formatter)


class GroupedCommand(TyperCommand):
    """Lists options under their `rich_help_panel` in plain text. Typer's rich help is slow to import."""

    def get_params(self, ctx: Any) -> list[Any]:
        return use_plain_converters(super().get_params(ctx))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str | None, list[tuple[str, str]]] = {"Arguments": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                title = "Arguments" if is_argument else getattr(parameter, "rich_help_panel", None)
                sections.setdefault(title, []).append(record)
        ungrouped = sections.pop(None)
        sections["Other options" if len(sections) > 1 else "Options"] = ungrouped
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_examples(str(self.name), formatter)


def _write_examples(name: str, formatter: Any) -> None:
    with formatter.section("Examples"):
        for example in EXAMPLES[name]:  # unwrapped, so that each can be copied
            formatter.write(f"  {PROGRAM} {example}\n")
