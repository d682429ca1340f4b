"""Forecasts of a running unit: their lives and their time column."""

import numpy as np
import pandas as pd
import pytest

from support import run_cli
from tsdiff_runtime import Generator
from tsdiff_runtime.prognosis.filter import DegradationFilter


@pytest.fixture(scope="module")
def generator(bundle):
    return Generator.load(bundle, "cpu")


@pytest.fixture(scope="module")
def context(generator):
    """A generated unit, without its last 60 rows."""
    life = generator.generate(1, lives=True, seed=3)
    return pd.DataFrame(life.values[0, :-60], columns=life.channels)


def count_remaining_rows(forecasts):
    return (forecasts.conditions["hi"] > 0).sum(axis=1) + 1


def test_forecasts_fail_as_the_filter_predicts(generator, context):
    metadata, row_count = generator.metadata, len(context)
    tracker = DegradationFilter(metadata.degradation, metadata.schema)
    tracker.update(context.to_numpy(), np.full((row_count, 1), np.nan), np.full(row_count, -1))
    remaining_rows = count_remaining_rows(generator.generate(200, continue_from=context, length=90, seed=0))
    np.testing.assert_allclose(
        np.quantile(remaining_rows, [0.5, 0.05, 0.95]), tracker.summarize()[3:], atol=2
    )


def test_a_forecast_keeps_the_units_own_offset(generator, context):
    first, second = (
        generator.generate(20, continue_from=frame, length=40, hi=0.5, seed=0).values[:, -10:, -1].mean()
        for frame in (context, context.assign(speed=context.speed + 40))
    )
    assert second - first == pytest.approx(40, abs=4)


def test_a_listed_hi_declines_on_at_its_own_rate_since_the_last_repair(generator, context):
    hi = np.concatenate([np.linspace(0.3, 0, len(context) - 51), np.linspace(0.9, 0.4, 51)])
    forecasts = generator.generate(4, continue_from=context.assign(hi=hi), length=40, seed=0)
    np.testing.assert_allclose(forecasts.conditions["hi"], [np.linspace(0.39, 0, 40)] * 4, atol=1e-4)


def test_the_command_counts_on_from_the_files_time_column(bundle, context, tmp_path):
    path, out = tmp_path / "context.csv", tmp_path / "forecasts.csv"
    context.assign(hours=np.arange(len(context)) + 7).to_csv(path, index=False)
    run_cli("generate", "--model", bundle, "--continue-from", path, "--length", 2, "-n", 2, "--out", out)
    assert pd.read_csv(out).iloc[:, 1].tolist() == [len(context) + 7, len(context) + 8] * 2
