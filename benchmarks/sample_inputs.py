"""Sample files and variables for the inputs that the manual expects from the user."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from asammdf import MDF, Signal

from harness import get_data_directory
from tsdiff_edge.data.simulators.pumps import simulate_fleet

ENGINE_COUNT = 20
VARIABLES = {
    "healthy": "_rng.normal(size=(20_000, 2))",
    "worn": "_rng.laplace(size=(20_000, 2))",
    "values": "_engines.cut(_starts, 48)",
    "hi": "_engines.conditions[_starts + 47, 0]",
}
PREAMBLE = """
import numpy
from tsdiff_edge.data.load import load_recordings

_rng, _engines = numpy.random.default_rng(0), load_recordings(["train_FD001.txt"])
_starts = _engines.starts(48)[::10]
"""


def define_variables(code: str) -> str:
    """Return Python code that defines the VARIABLES that `code` uses without assigning them."""
    used = [name for name in VARIABLES if re.search(rf"[( ]{name}[,}}]", code)]
    unset = [name for name in used if not re.search(rf"\b{name}( =| in )", code)]
    return "".join([PREAMBLE if unset else "", *(f"{name} = {VARIABLES[name]}\n" for name in unset)])


def write_files(directory: Path) -> None:
    for path in get_data_directory("cwru").resolve().glob("*.mat"):
        (directory / path.name).symlink_to(path)
    for name in ("Bearing1_1", "Bearing1_2"):
        (directory / name).symlink_to(get_data_directory("xjtu").resolve() / "35Hz12kN" / name)
    for name in ("train_FD001.txt", "test_FD001.txt"):
        engines = pd.read_csv(get_data_directory("cmapss") / name, sep=r"\s+", header=None)
        engines[engines[0] <= ENGINE_COUNT].to_csv(directory / name, sep=" ", header=False, index=False)
    remaining = (get_data_directory("cmapss") / "RUL_FD001.txt").read_text().splitlines(keepends=True)
    (directory / "RUL_FD001.txt").write_text("".join(remaining[:ENGINE_COUNT]))
    (directory / "hydraulic").symlink_to(get_data_directory("plants").resolve() / "raw" / "hydraulic")
    (directory / "mine.yaml").write_text("data:\n  window: 24\n")
    running_pump = simulate_fleet(1, seed=1)
    readings = pd.DataFrame(running_pump.values[:100], columns=running_pump.schema.channel_names)
    readings.to_csv(directory / "since_march.csv", index=False)

    rng, row_count = np.random.default_rng(0), 1800
    table = pd.DataFrame({"time": pd.date_range("2024-03-02", periods=row_count, freq="min")})
    for name, level in {"Flow [m3/h]": 40, "Pressure [bar]": 6}.items():
        table[name] = (level + np.sin(np.arange(row_count) / 50) + rng.normal(0, 0.2, row_count)).round(2)
    table.to_csv(directory / "export.csv", index=False)
    with MDF() as mdf_file:
        signals = {"EngineSpeed": 40 * table["Flow [m3/h]"], "OilPressure": table["Pressure [bar]"]}
        mdf_file.append(
            [
                Signal(series.to_numpy(), np.arange(row_count) / 10, name=name)
                for name, series in signals.items()
            ]
        )
        mdf_file.save(directory / "drive.mf4")
    table[:1200].to_csv(directory / "old_pump.csv", index=False)
    table[1200:].to_csv(directory / "new_pump.csv", index=False)
    failures = pd.DataFrame({"start": table["time"][299::300], "event": "bearing failure"})
    failures.to_excel(directory / "maintenance.xlsx", index=False)
    table.loc[::211, "Flow [m3/h]"] = -200
    table["pump"], table["load"] = (
        np.repeat(list("ABCDEF"), row_count // 6),
        np.repeat([50, 75, 100], row_count // 3),
    )
    table.to_csv(directory / "plant.csv", index=False)
