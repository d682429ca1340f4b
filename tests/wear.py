"""A small fleet with known lifetimes, as a table."""

import numpy as np
import pandas as pd


def simulate_wear_table(lifetimes, ages=None, seed=0):
    """Return hourly rows of the pumps P-0, P-1, ..., whose temperature rises from 60 to 80 at failure.

    `ages` maps the index of a pump that is still running to the number of its rows.
    """
    rng, tables = np.random.default_rng(seed), []
    for index, lifetime in enumerate(lifetimes):
        wear = np.linspace(0, 1, lifetime)[: (ages or {}).get(index)] ** 1.5
        columns = {
            "time": pd.date_range("2024-01-01", periods=len(wear), freq="h"),
            "pump": f"P-{index}",
            "temp": (60 + 20 * wear + rng.normal(0, 0.7, len(wear))).round(2),
            "flow": (30 - 5 * wear + rng.normal(0, 0.5, len(wear))).round(2),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
