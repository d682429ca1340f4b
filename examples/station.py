"""Write two CSV files of the simulated pump station, as a historian would export them.

    python examples/station.py

station.csv has twelve pumps that ran to failure. P-113.csv has one that is still running, with a drifting
pressure transmitter. The tutorial docs/tutorials/plant.md starts from these files.
"""

import numpy as np
import pandas as pd

from tsdiff_edge import Recordings
from tsdiff_edge.data.simulators.plant import ROWS_PER_DAY, simulate_plant

OUTAGE_ROWS, OUTAGE_TEMPERATURE_RISE = 48, 15.0  # of the cooling fan; °C
RUNNING_ROWS, DRIFT_ROWS, DRIFT_BAR = 14 * ROWS_PER_DAY, 3 * ROWS_PER_DAY, 1.0


def build_pump_table(data: Recordings, index: int, name: str) -> pd.DataFrame:
    headings = [
        f"{channel.name} [{channel.unit}]" if channel.unit else channel.name
        for channel in data.schema.channels
    ]
    table = pd.DataFrame(data.values[data.rows(index)], columns=headings)
    start = pd.Timestamp(data.start_times[index], unit="s")
    table.insert(0, "time", pd.date_range(start, periods=len(table), freq="15min"))
    table.insert(1, "pump", name)
    return table.assign(fault="normal")


def add_cooling_outage(table: pd.DataFrame, life_fraction: float) -> pd.DataFrame:
    """Return `table` with one labelled outage, which starts at `life_fraction` of its rows."""
    first_row = int(life_fraction * len(table))
    is_outage = table.index.to_series().between(first_row, first_row + OUTAGE_ROWS - 1)
    rise = OUTAGE_TEMPERATURE_RISE * is_outage.ewm(alpha=0.25, adjust=False).mean()
    heading = "bearing_temperature [°C]"
    return table.assign(
        fault=np.where(is_outage, "no_cooling", "normal"), **{heading: (table[heading] + rise).round(1)}
    )


fleet = simulate_plant()
station = pd.concat(
    add_cooling_outage(build_pump_table(fleet, index, f"P-{101 + index}"), (index + 0.5) / len(fleet))
    for index in range(len(fleet))
)
station.to_csv("station.csv", mode="x", index=False, float_format="%g")
print(f"Wrote station.csv: {len(station):,} rows of {len(fleet)} pumps.")

life = build_pump_table(simulate_plant(pump_count=1, seed=1), 0, "P-113")
running = life.head(RUNNING_ROWS).copy()
drift = np.interp(running.index, (RUNNING_ROWS - DRIFT_ROWS, RUNNING_ROWS), (0, DRIFT_BAR))
running["pressure [bar]"] = (running["pressure [bar]"] + drift).round(2)
running.to_csv("P-113.csv", mode="x", index=False, float_format="%g")
print(f"Wrote P-113.csv: {len(running):,} rows of a pump that fails {len(life) - len(running):,} rows later.")
