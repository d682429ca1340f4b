"""Options and output shared by the commands."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tsdiff_runtime.errors import TsdiffError
from tsdiff_runtime.flags import parse_pairs

DEFAULT_RUN = Path("runs/default")
DEFAULT_BUNDLE = Path("model.tsdiff")
FAILED_VERDICT_STATUS = 3  # 1 is an error and 2 is a usage error

ForceOption = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON on stdout.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one setting; repeatable.")
]


def build_option(group: str, help: str, *flags: str, metavar: str | None = None) -> Any:
    """Return a Typer option that --help lists under the heading `group`."""
    return typer.Option(*flags, help=help, metavar=metavar, rich_help_panel=group)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


def check_stdout_conflict(out: Path, as_json: bool) -> None:
    if as_json and str(out) == "-":
        raise TsdiffError("--json and --out - would both print on stdout. Give one of them.")


def parse_settings(pairs: Sequence[str] | None) -> dict[str, Any]:
    """Return the arguments of --set as a mapping, with each value parsed as YAML."""
    from tsdiff_edge.settings import parse_yaml

    return {key: parse_yaml(value, f"--set {key}") for key, value in parse_pairs("--set", pairs).items()}
