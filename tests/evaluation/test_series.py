"""The report on recordings and lives."""

import numpy as np
import pytest

from tsdiff_edge import evaluate
from tsdiff_edge.data.load import load_recordings
from tsdiff_edge.evaluation import api, reference
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.series import SeriesReport, evaluate_series
from tsdiff_edge.evaluation.series_sample import SeriesSample
from tsdiff_runtime import Generator

REAL = load_recordings("simulator")


@pytest.fixture(scope="module")
def generator(bundle):
    return Generator.load(bundle, "cpu")


def get_verdicts(windows):
    real_reference = Reference(REAL, np.ones(len(REAL.values), bool), windows.origin.window)
    report = evaluate_series([SeriesSample.from_windows(windows)], real_reference, 0, with_figures=False)
    return {topic: verdict.level for topic, verdict in report.verdicts.items()}


def test_a_file_of_lives_is_scored_and_plotted(generator, bundle, without_networks, tmp_path):
    generator.write(tmp_path / "lives.h5", 15, lives=True, seed=0)
    metrics = evaluate(tmp_path / "lives.h5", out=tmp_path / "report", model=bundle)
    assert (metrics["verdict"]["lives"], metrics["verdict"]["continuity"]) == ("pass", "pass")
    assert metrics["series"]["within_units"]["value"] == pytest.approx(1, abs=0.15)
    assert "Real beside generated lives" in (tmp_path / "report" / "report.html").read_text()


def test_a_fleet_of_clones_fails(generator):
    lives = generator.generate(30, lives=True, seed=0)
    for array in (lives.values, lives.lengths, lives.conditions["hi"]):
        array[:] = array[0]
    assert get_verdicts(lives)["lives"] == "fail"


def test_a_drift_at_fixed_conditions_fails(generator):
    recordings = generator.generate(8, length=400, hi=1, seed=0)
    assert get_verdicts(recordings) == {"continuity": "pass"}
    recordings.values[..., 0] += np.linspace(0, generator.metadata.channel_deviations[0], 400)
    assert get_verdicts(recordings) == {"continuity": "fail"}


def test_fidelity_says_when_only_the_long_recordings_fail(generator, without_networks, monkeypatch):
    lives = generator.generate(20, lives=True, seed=0)
    lives.values[:, ::2] += 2 * np.array(generator.metadata.channel_deviations)
    monkeypatch.setattr(api, "generate_series_samples", lambda *_: [SeriesSample.from_windows(lives)])
    monkeypatch.setattr(api, "evaluate_series", lambda *_, **__: SeriesReport())
    monkeypatch.setattr(reference, "MAX_WINDOWS", 256)
    metrics = evaluate(generator, REAL)
    assert metrics["verdict"]["fidelity"] == "fail"
    assert "Long recordings: fail" in metrics["advice"]["fidelity"]
    assert "Windows: fail" not in metrics["advice"]["fidelity"]
    assert metrics["series"]["trees"]["value"] > 0.95
