import csv
import json
import signal
import time

import numpy as np
import pytest
import torch

from support import TINY_SETTINGS, run_cli
from tsdiff_edge import Recording, load_teacher, train
from tsdiff_edge.data.simulators.pumps import simulate_fleet
from tsdiff_edge.training.learner import Learner
from tsdiff_edge.training.prepare import prepare_run
from tsdiff_edge.training.run import Run
from tsdiff_export import export
from tsdiff_runtime import Generator, TsdiffError, read_windows

FLEET = simulate_fleet(12)
DIVERGING_SETTINGS = TINY_SETTINGS | {"training.learning_rate": 1e12}


def interrupt_at(monkeypatch, update):
    run_update = Learner.run_update

    def interrupt_and_update(self, budget):
        if (
            budget.completed_count == update - 1 and self.objective.name == "denoiser"
        ):  # this update still completes
            signal.raise_signal(signal.SIGINT)
        return run_update(self, budget)

    monkeypatch.setattr(Learner, "run_update", interrupt_and_update)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("recipe", ["mixture", "plant"])
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, monkeypatch, recipe):
    settings = TINY_SETTINGS | {"stages.recipe": recipe}
    uninterrupted = Run.load(train(FLEET, tmp_path / "uninterrupted", settings=settings, device="cpu"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 17)
        train(FLEET, tmp_path / "resumed", settings=settings, device="cpu")
    with pytest.raises(TsdiffError, match=r"stopped at update 17.*--resume"):
        export(tmp_path / "resumed", tmp_path / "a.tsdiff")
    resumed = Run.load(train(out=tmp_path / "resumed", resume=True, device="cpu"))
    assert resumed.progress.updates == 40
    assert resumed.compute_teacher_sha256() == uninterrupted.compute_teacher_sha256()


def test_resume_trains_further_but_refuses_another_network_or_other_data(tmp_path):
    out = train(FLEET, tmp_path / "run", settings=TINY_SETTINGS)
    with pytest.raises(TsdiffError, match=r"cannot change data\.window"):
        train(out=out, window=30, resume=True)
    with pytest.raises(TsdiffError, match="other data"):
        train(simulate_fleet(12, seed=1), out, resume=True)
    train(FLEET, out, settings={"training.updates": 50}, resume=True)
    assert list(csv.DictReader((out / "losses.csv").read_text().splitlines()))[-1]["update"] == "50"


def test_a_time_budget_replaces_the_number_of_updates(tmp_path):
    progress = Run.load(
        train(FLEET, tmp_path / "run", settings={**TINY_SETTINGS, "training.updates": 10**9}, minutes=0.01)
    ).progress
    assert progress.finished
    assert progress.updates < 10**9
    assert progress.seconds >= 0.6


def test_force_replaces_a_run_and_keeps_the_users_other_files(tmp_path):
    out = train(FLEET, tmp_path / "run", settings=TINY_SETTINGS)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(TsdiffError, match="already holds a run"):
        train(FLEET, out, settings=TINY_SETTINGS)
    assert Run.load(train(FLEET, out, settings=TINY_SETTINGS, window=8, force=True)).metadata.window == 8
    assert (out / "notes.txt").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.fixture
def frozen_time(monkeypatch):
    """Checkpoints are written by elapsed time. This clock advances only when a test changes `[0]`."""
    seconds = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: seconds[0])
    return seconds


def test_a_loss_that_turns_nan_is_reported_and_leaves_nothing(tmp_path, frozen_time):
    with pytest.raises(TsdiffError, match=r"NaN.*training\.learning_rate"):
        train(FLEET, tmp_path / "runs/nan", settings=DIVERGING_SETTINGS)
    assert not list(tmp_path.iterdir())


def test_a_nan_loss_after_slow_preparation_leaves_a_resumable_checkpoint(
    tmp_path, monkeypatch, caplog, frozen_time
):
    def prepare_slowly(*arguments, **keywords):
        frozen_time[0] += 60
        return prepare_run(*arguments, **keywords)

    monkeypatch.setattr("tsdiff_edge.api.prepare_run", prepare_slowly)
    with pytest.raises(TsdiffError, match="NaN"):
        train(FLEET, tmp_path / "run", settings=DIVERGING_SETTINGS)
    assert "keeps its checkpoint of update 0" in caplog.text
    train(out=tmp_path / "run", settings={"training.learning_rate": 1e-3}, resume=True)
    assert Run.load(tmp_path / "run").progress.finished


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("missing.txt", {}, "missing.txt does not exist"),
        (np.random.default_rng(0).normal(size=(30, 2)), {"window": 48}, "longest recording has 30"),
        (np.ones((100, 2)), {}, "constant"),
        (FLEET, {"minutes": 0}, "training.minutes"),
        (FLEET, {"device": "tpu"}, "no device 'tpu'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, data, options, message):
    with pytest.raises(TsdiffError, match=message):
        train(data, tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_the_callers_random_state_is_unchanged(tmp_path):
    state = torch.get_rng_state()
    train(FLEET, tmp_path / "run", settings=TINY_SETTINGS)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_network_learns_what_a_mixture_cannot_and_the_student_keeps_it(tmp_path):
    """Every reading is near −1 or 1. One cluster gives a plain Gaussian, which has 38% between ±0.5."""
    rng = np.random.default_rng(0)
    recordings = [Recording(rng.choice([-1, 1], 400) + rng.normal(0, 0.15, 400)) for _ in range(40)]
    settings = {"stages.max_clusters": 1, "training.updates": 400, "training.batch": 64}
    settings |= {"network.stem_stride": 1, "distillation.pairs": 2000, "distillation.updates": 400}
    run = train(recordings, tmp_path / "run", window=8, settings=settings)
    for generator in (load_teacher(run), Generator.load(export(run, tmp_path / "a.tsdiff", steps=1))):
        values = generator.generate(2000, seed=0).values
        assert np.mean(np.abs(values) < 0.5) < 0.12
        assert np.abs(values).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "heun"])
def test_a_teachers_windows_do_not_depend_on_the_batch(run, sampler):
    generator = load_teacher(run, backend="cpu", sampler=sampler, steps=5, guidance=0.5)
    large_batch, small_batch = (
        generator.generate(70, hi=0.3, seed=1).values,
        generator.generate(3, hi=0.3, seed=1).values,
    )
    assert np.mean(small_batch == large_batch[:3]) > 0.99


def test_generate_and_inspect_accept_a_run_directory(run, tmp_path):
    result = run_cli(
        "generate", "--model", run, "--sampler", "ddim", "--steps", "3", "--out", tmp_path / "a.h5"
    )
    assert "3 ddim steps" in result.stderr
    assert read_windows(tmp_path / "a.h5").values.shape == (256, 20, 6)
    description = json.loads(run_cli("inspect", run, "--json").stdout)
    assert description["finished"]
    assert description["updates"] == 40
    assert 0.9 < description["validation_loss"] < 1.2


def test_resume_counts_the_whole_run_and_keeps_changed_settings(tmp_path):
    out = train(FLEET, tmp_path / "run", settings=TINY_SETTINGS, minutes=0.002)
    with pytest.raises(TsdiffError, match="count the whole run"):
        train(out=out, minutes=0.0001, resume=True)
    train(out=out, settings={"sampling.guidance": 0.5}, resume=True)
    updates = Run.load(out).progress.updates + 41
    run = Run.load(train(out=out, settings={"training.updates": updates}, resume=True))
    assert (run.progress.updates, run.settings.sampling.guidance) == (updates, 0.5)


def test_precut_windows_keep_their_length_and_are_exported_from_little_data(tmp_path):
    windows = np.random.default_rng(0).normal(size=(9, 8, 1))
    settings = {key: value for key, value in TINY_SETTINGS.items() if key != "data.window"} | {
        "training.updates": 1
    }
    bundle = export(train(windows, tmp_path / "run", settings=settings), tmp_path / "a.tsdiff", steps=1)
    assert Generator.load(bundle).generate(2).values.shape == (2, 8, 1)


def test_the_command_prints_nothing_after_its_summary(tmp_path):
    result = run_cli("train", "--out", tmp_path / "run", "--set", "training.updates=2", "--device", "cpu")
    assert result.stderr.splitlines()[-1].startswith("Wrote ")
