"""A known table, and helpers that write it as text in any layout."""

import numpy as np
import pandas as pd

ROW_COUNT = 96
A, B = np.random.default_rng(0).normal((50, 4), (1, 0.3), (ROW_COUNT, 2)).round(2).T
VALUES = np.float32([A, B]).T
TIMES = pd.date_range("2026-03-16 06:00", periods=ROW_COUNT, freq="30min")
START = TIMES[0].timestamp()


INDICES = np.arange(ROW_COUNT)


def format_rows(pattern, step="30min", **columns):
    """Format `pattern` for each row, with its index i, time t, next time u, values a and b, and `columns`."""
    times = pd.date_range(TIMES[0], periods=ROW_COUNT + 1, freq=step)
    rows = pd.DataFrame({"t": times[:-1], "u": times[1:], "a": A, "b": B, **columns}).to_dict("records")
    return "".join(pattern.format(i=index + 1, **row) + "\n" for index, row in enumerate(rows))


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).write_text(text, encoding="utf-8")
    return directory / name if len(files) == 1 else directory


def list_channels(data):
    return [
        f"{channel.name} [{channel.unit}]" if channel.unit else channel.name
        for channel in data.schema.channels
    ]
