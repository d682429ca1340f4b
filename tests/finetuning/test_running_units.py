"""Training on units that have not failed, with and without an old model."""

import shutil

import numpy as np
import pytest

from released.models import get_model_directory
from support import TINY_SETTINGS
from tsdiff_edge import Recording, load_teacher, train
from tsdiff_edge.data.load import load_for_model
from tsdiff_edge.training.run import Run
from tsdiff_runtime import TsdiffError
from wear import simulate_wear_table

SETTINGS = TINY_SETTINGS | {
    "training.updates": 2,
    "training.surrogate_windows": 32,
    "sampling.steps": 1,
    "network.widths": (8, 8),
    "network.embedding": 8,
}
FLEET = simulate_wear_table((80, 90, 100, 110, 120, 130, 100, 110), ages={6: 40, 7: 30})
FLEET_OPTIONS = {"run_to_failure": True, "running": ["P-6", "P-7"], "run_column": "pump"}


@pytest.fixture(scope="module")
def fleet_run(tmp_path_factory):
    settings = SETTINGS | {"stages.recipe": "mixture", "stages.max_clusters": 2}
    return train(FLEET, tmp_path_factory.mktemp("fleet") / "run", settings=settings, **FLEET_OPTIONS)


def draw_lifetimes(path):
    return load_teacher(path).create_job(200, lives=True, seed=0).layout.lengths


def get_surrogate_failure_readings(run):
    return run.data.values[run.data.bounds[len(run.real_data) + 1 :] - 1]


@pytest.mark.parametrize("recipe", ["mixture", "plant"])
def test_running_units_train_without_shortening_lives(recipe, fleet_run, tmp_path):
    path = fleet_run
    if recipe == "plant":
        path = train(FLEET, tmp_path / "run", settings=SETTINGS | {"stages.recipe": recipe}, **FLEET_OPTIONS)
    data, lifetimes = Run.load(path).data, draw_lifetimes(path)
    assert data.running_units == ("pump P-6", "pump P-7")
    assert data.conditions[data.bounds[-2:] - 1, 0] == pytest.approx([0.6, 0.73], abs=0.1)
    assert np.quantile(lifetimes, [0.1, 0.5, 0.9]) == pytest.approx([85, 105, 125], abs=10)


def test_a_run_with_running_units_resumes_on_the_same_data(fleet_run, tmp_path):
    path = shutil.copytree(fleet_run, tmp_path / "run")
    train(FLEET, path, resume=True, settings={"training.updates": 3}, **FLEET_OPTIONS)
    assert Run.load(path).progress.updates == 3


def test_new_data_without_hi_is_running_and_keeps_the_fleets_wear(fleet_run, tmp_path):
    table, parent = simulate_wear_table([120], ages={0: 72}, seed=1), Run.load(fleet_run)
    path = train(table, tmp_path / "new", start_from=fleet_run)
    train(table, path, start_from=fleet_run, resume=True, settings={"training.updates": 3})
    run, expected_hi = Run.load(path), np.linspace(1, 0, 120)[:72]
    assert run.real_data.conditions[:, 0] == pytest.approx(expected_hi, abs=0.08)
    assert load_for_model(table, run.metadata).conditions[:, 0] == pytest.approx(expected_hi, abs=0.08)
    assert get_surrogate_failure_readings(run).mean(axis=0) == pytest.approx([80, 25], abs=1.5)
    assert run.parent.surrogate_count >= 16
    assert np.median(draw_lifetimes(path)) == pytest.approx(105, abs=15)
    assert run.metadata.degradation.curves == parent.metadata.degradation.curves


def test_a_unit_that_outlives_the_fleet_raises_the_expected_lifetime(fleet_run, tmp_path):
    path = train(simulate_wear_table([300], ages={0: 240}), tmp_path / "new", start_from=fleet_run)
    old, new = (Run.load(directory).metadata.degradation.lifetime for directory in (fleet_run, path))
    assert new.location - old.location == pytest.approx(np.log(270 / 105) / 7, abs=0.04)
    assert draw_lifetimes(path).max() > 240


def test_a_channel_on_another_scale_is_adapted_and_does_not_count_towards_hi(fleet_run, tmp_path):
    table = simulate_wear_table([100], ages={0: 60}, seed=1)
    run = Run.load(train(table.assign(temp=table.temp + 273), tmp_path / "new", start_from=fleet_run))
    assert run.real_data.conditions[-1, 0] == pytest.approx(0.4, abs=0.12)
    assert get_surrogate_failure_readings(run).mean(axis=0) == pytest.approx([353, 25], abs=3)


@pytest.mark.parametrize("name", ["mixture", "pumps"])
def test_a_released_bundle_infers_hi_from_its_generated_lives(name, tmp_path):
    directory = get_model_directory(2, name)
    fleet = Run.load(directory / "run").data
    rows = slice(fleet.rows(0).stop - 25)
    settings = {"training.updates": 2, "training.surrogate_windows": 48}
    bundle = directory / "model.tsdiff"
    path = train(Recording(fleet.values[rows]), tmp_path / "new", start_from=bundle, settings=settings)
    assert Run.load(path).real_data.conditions == pytest.approx(fleet.conditions[rows], abs=0.1)


def test_an_old_model_without_lives_cannot_take_running_units(tmp_path):
    bundle = get_model_directory(2, "regimes") / "model.tsdiff"
    with pytest.raises(TsdiffError, match=r"--running needs lives, and .*model\.tsdiff did not train on any"):
        train(FLEET, tmp_path / "new", start_from=bundle, running="P-6")
