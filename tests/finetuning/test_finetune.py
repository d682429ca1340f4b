import json
import shutil
from dataclasses import replace
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace as replace_fields
from scipy.signal import periodogram

from released.models import get_model_directory
from support import TINY_SETTINGS, run_cli
from tsdiff_edge import Recording, load_teacher, train
from tsdiff_edge.data.load import load_for_model, load_recordings
from tsdiff_edge.data.recordings import Recordings
from tsdiff_edge.data.simulators.pumps import simulate_fleet
from tsdiff_edge.finetuning.adaptation import DomainAdaptation
from tsdiff_edge.finetuning.alignment import pair_channels
from tsdiff_edge.training.run import Run
from tsdiff_runtime import TsdiffError
from tsdiff_runtime.bundle.manifest import MANIFEST, Bundle
from tsdiff_runtime.bundle.metadata import Channel, Schema
from tsdiff_runtime.generator import Generator

SHORT_TRAINING = {"training.updates": 5, "training.surrogate_windows": 64}
SMALL_FLEET = simulate_fleet(3, seed=7)


def simulate_machine(levels, seed, gain=1.0, offset=0.0):
    """Return two noisy channels, of which the first rises to its state's level."""
    rng = np.random.default_rng(seed)
    return [
        Recording((rng.normal(size=(200, 2)) + np.array([level, 0])) * gain + offset, {"state": state})
        for state, level in levels.items()
        for _ in range(3)
    ]


@pytest.fixture(scope="module")
def labelled_run(tmp_path_factory):
    old = simulate_machine({"good": 0, "loose": 6}, seed=0)
    return train(old, tmp_path_factory.mktemp("old") / "run", settings=TINY_SETTINGS | SHORT_TRAINING)


def test_a_fault_of_the_old_machine_appears_in_the_new_ones_scale(labelled_run, tmp_path):
    old = shutil.copytree(labelled_run, tmp_path / "old")
    new = simulate_machine({"good": 0, "bent": -4}, seed=1, gain=10, offset=500)
    out = train(new, tmp_path / "new", start_from=old)
    parent = Run.load(old)
    shutil.rmtree(old)

    train(new, out, settings={"training.updates": 8}, start_from=old, resume=True)
    run, generator = Run.load(out), load_teacher(out, steps=2)
    for state, level in {"good": 500, "bent": 460, "loose": 560}.items():
        values = generator.generate(200, state=state, seed=0).values
        assert values.mean(axis=(0, 1)) == pytest.approx([level, 500], abs=4)
        assert values.std(axis=(0, 1)) == pytest.approx([10, 10], rel=0.15)
    assert run.parent.teacher_sha256 == parent.compute_teacher_sha256()
    assert run.progress.updates == 8
    assert set(run.metadata.training_spans) == {
        Recordings.join(new).compute_digest(index) for index in range(len(new))
    }


@pytest.fixture(scope="module")
def tone_run(tmp_path_factory):
    """A machine sampled at 100 Hz, whose first channel has a tone at 12.5 Hz when it is loose."""
    rng, tone = np.random.default_rng(0), np.sin(2 * np.pi * np.arange(400) / 8)[:, None] * [4, 0]
    recordings = [
        Recording(rng.normal(size=tone.shape) + tone * (fault == "loose"), {"fault": fault, "load": load})
        for fault in ("normal", "loose")
        for load in (1.0, 2.0, 3.0)
    ]
    data = Recordings.join(recordings, ["x", "y"], sample_rate=100.0)
    return train(
        data,
        tmp_path_factory.mktemp("tone") / "run",
        settings=TINY_SETTINGS | SHORT_TRAINING | {"data.window": 32, "stages.recipe": "mixture"},
    )


@pytest.mark.parametrize("rate", [50, 250])
def test_a_fault_keeps_its_frequency_on_a_machine_with_another_rate_and_other_names(tone_run, tmp_path, rate):
    noise = 500 + 10 * np.random.default_rng(1).normal(size=4000)
    new = Recordings.join([Recording(noise)], ["acc"], sample_rate=rate)
    options = {"rename": ["acc=x"], "start_from": tone_run}
    out = train(new, tmp_path / "new", **options)
    train(new, out, settings={"training.updates": 8}, resume=True, **options)

    generator = load_teacher(out, steps=2)
    assert generator.metadata.schema.sample_rate == rate
    assert generator.metadata.schema.condition_names == ("fault",)
    normal, loose = (generator.generate(300, fault=x, seed=0).values[..., 0] for x in ("normal", "loose"))
    assert [normal.mean(), loose.mean(), normal.std()] == pytest.approx([500, 500, 10], abs=1)
    hertz, (healthy, faulty) = periodogram([normal, loose], rate, "hann", 1024)
    healthy, faulty = healthy.mean(axis=0), faulty.mean(axis=0)
    assert hertz[faulty.argmax()] == pytest.approx(12.5, abs=1)
    assert faulty.max() > 10 * healthy.max()
    # Near the top of the band only noise is left, also where the old machine had no band.
    assert faulty[hertz > 0.4 * rate].mean() == pytest.approx(healthy[hertz > 0.4 * rate].mean(), rel=0.3)


def test_a_format_with_fixed_columns_is_renamed_and_reloaded_the_same_way():
    data = load_recordings("simulator", rename=["flow=F1"], channels=["F1", "speed"])
    reloaded = load_for_model("simulator", SimpleNamespace(schema=data.schema))
    assert data.schema.channel_names == reloaded.schema.channel_names == ("F1", "speed")
    np.testing.assert_array_equal(
        reloaded.values, load_recordings("simulator", channels=["flow", "speed"]).values
    )
    for invalid in ("flo=F1", "flow=speed"):
        with pytest.raises(TsdiffError, match="Its channels are"):
            load_recordings(SMALL_FLEET, rename=[invalid])


def test_single_channels_are_paired_whatever_their_names():
    def build_schema(*names):
        return Schema("a machine", tuple(map(Channel, names)))

    assert pair_channels(build_schema("acc"), build_schema("drive_end")) == [0]
    assert pair_channels(build_schema("z", "x"), build_schema("x", "y", "z")) == [2, 0]
    with pytest.raises(TsdiffError, match="--rename acc=x"):
        pair_channels(build_schema("acc"), build_schema("x", "y"))


def test_the_command_line_fine_tunes_on_lives_and_transfers_no_real_row(run, tmp_path):
    options = [f"--set={key}={value}" for key, value in SHORT_TRAINING.items()]
    result = run_cli(
        "train", "simulator", "--from", run, "--out", tmp_path / "new", "--seed=1", "--json", *options
    )
    description, old, new = json.loads(result.stdout), Run.load(run), Run.load(tmp_path / "new")
    assert "fine-tuned from a model of" in description["trained_on"]
    assert description["recordings"] == 100
    assert description["started_from_teacher_sha256"] == old.compute_teacher_sha256()
    assert description["surrogate_recordings"] == 6
    surrogates = new.data.values[len(new.real_data.values) :]
    assert not {row.tobytes() for row in surrogates} & {row.tobytes() for row in old.data.values}
    assert (new.data.conditions[new.data.bounds[1:] - 1] == 0).all()  # each is a whole life
    first, second = (
        state.get_tensors("teacher.denoiser")["embed_angle.1.weight"].flatten() for state in (old, new)
    )
    assert np.corrcoef(first, second)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("version", "name"), [(1, "mixture"), (1, "plant"), (2, "regimes"), (2, "pumps"), (2, "batches")]
)
def test_a_released_bundle_is_enough_to_train_its_successor(version, name, tmp_path):
    directory = get_model_directory(version, name)
    parent, bundle = Run.load(directory / "run"), shutil.copy(directory / "model.tsdiff", tmp_path)
    data = parent.data.take_first(min(3, len(parent.data)))
    settings = {"training.updates": 2, "training.surrogate_windows": 32}
    run = Run.load(train(data, tmp_path / "new", start_from=bundle, settings=settings))
    assert run.record.kind == parent.record.kind
    assert run.settings.network == parent.settings.network
    manifest = Bundle.read(bundle).manifest
    assert run.parent.teacher_sha256 == manifest.provenance["teacher_sha256"]
    surrogates = run.data.values[len(data.values) :]
    assert len(surrogates) == pytest.approx(32 * parent.metadata.window, rel=0.4)
    fleet_values = parent.data.values
    assert (np.abs(surrogates.mean(axis=0) - fleet_values.mean(axis=0)) < fleet_values.std(axis=0)).all()


@pytest.mark.parametrize(
    ("provenance", "message"),
    [
        ({"settings": None}, r"provenance\.settings.*expected an object"),
        ({"settings": {"training": {"batch": 0}}}, r"invalid training settings.*training\.batch"),
        ({"teacher_sha256": 1}, r"provenance\.teacher_sha256.*expected a string"),
    ],
)
def test_a_bundle_with_invalid_provenance_is_refused(provenance, message, tmp_path):
    path = tmp_path / "model.tsdiff"
    with ZipFile(get_model_directory(2, "mixture") / "model.tsdiff") as source, ZipFile(path, "w") as target:
        manifest = json.loads(source.read(MANIFEST))
        manifest["provenance"] |= provenance
        for name in source.namelist():
            target.writestr(name, json.dumps(manifest) if name == MANIFEST else source.read(name))
    with pytest.raises(TsdiffError, match=message):
        train(SMALL_FLEET, tmp_path / "new", start_from=path)


def test_a_missing_parent_is_named(tmp_path):
    with pytest.raises(TsdiffError, match=r"old\.tsdiff, which does not exist"):
        train(SMALL_FLEET, tmp_path / "new", start_from=tmp_path / "old.tsdiff")


def test_an_old_model_that_replays_its_data_is_refused(labelled_run, tmp_path, monkeypatch):
    generate, real = Generator.generate, Run.load(labelled_run).data.values

    def replay_training_data(*arguments, **keywords):
        output = generate(*arguments, **keywords)
        return replace(output, values=np.resize(real, output.values.shape))

    monkeypatch.setattr(Generator, "generate", replay_training_data)
    with pytest.raises(TsdiffError, match="copies its training windows"):
        train(simulate_machine({"good": 0}, seed=1), tmp_path / "new", start_from=labelled_run)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            SMALL_FLEET.with_schema(
                channels=(
                    replace_fields(SMALL_FLEET.schema.channels[0], name="T1"),
                    *SMALL_FLEET.schema.channels[1:],
                )
            ),
            {},
            f"Pair them as in --rename T1={SMALL_FLEET.schema.channel_names[0]}",
        ),
        (SMALL_FLEET, {"window": 30}, r"window of 20 rows.*cannot change data\.window"),
        (
            SMALL_FLEET.with_schema(
                conditions=(replace_fields(SMALL_FLEET.schema.conditions[0], name="load"),)
            ),
            {},
            "adds load",
        ),
        (SMALL_FLEET.with_schema(sample_rate=1.0), {}, "one row every 3600 s.*a factor of 2.5"),
        (simulate_fleet(3, hi_cap=60), {}, "hi is capped at 125.* and at 60"),
        (None, {}, "needs the new machine's DATA"),
    ],
)
def test_data_that_does_not_fit_the_old_model_is_refused(run, tmp_path, data, options, message):
    with pytest.raises(TsdiffError, match=message):
        train(data, tmp_path / "new", start_from=run, **options)
    assert not list(tmp_path.iterdir())


def test_adaptation_separates_a_unit_conversion_from_added_noise_and_keeps_zeros():
    rng, count = np.random.default_rng(0), 400

    def simulate_windows(gain, noise):
        signal = 5 * rng.normal(size=(count, 1, 4))
        values = (signal + noise * rng.normal(size=(count, 32, 4))) * gain
        values[..., 3] = values[..., 3].clip(0)
        return values

    real, generated = (
        simulate_windows(np.array([1, 1.8, 1, 3]), np.array([1, 1, 2, 1])),
        simulate_windows(1, 1),
    )
    real[..., 1] += 32
    adaptation = DomainAdaptation.fit(
        real, generated, np.zeros((count, 32), int), 1, np.arange(count) // 10, is_fleet=True
    )
    result = np.array([adaptation(window, np.zeros(32, int)) for window in generated])
    np.testing.assert_allclose(result[..., 0], generated[..., 0], atol=1e-4)
    assert result.mean(axis=(0, 1)) == pytest.approx(real.mean(axis=(0, 1)), abs=1.5)
    assert result.mean(axis=1).std(axis=0) == pytest.approx(real.mean(axis=1).std(axis=0), rel=0.2)
    assert np.diff(result, axis=1).std(axis=(0, 1)) == pytest.approx(
        np.diff(real, axis=1).std(axis=(0, 1)), rel=0.1
    )
    assert np.array_equal(result[..., 3] == 0, generated[..., 3] == 0)


def write_wear_table(path, seed):
    """Write four units whose temperature rises until their last row."""
    rng, hours = np.random.default_rng(seed), np.tile(np.arange(80), 4)
    columns = {"unit": np.repeat(list("abcd"), 80), "temp": 60 + hours / 20 + rng.normal(size=len(hours))}
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def test_run_to_failure_is_not_inherited(tmp_path):
    old_table, new_table = (write_wear_table(tmp_path / f"{seed}.csv", seed) for seed in (0, 1))
    settings = TINY_SETTINGS | SHORT_TRAINING | {"stages.recipe": "mixture"}
    parent = train(old_table, tmp_path / "old", settings=settings, run_column="unit", run_to_failure=True)
    assert Run.load(train(new_table, tmp_path / "running", start_from=parent)).real_data.is_running.all()
    run = Run.load(train(new_table, tmp_path / "new", start_from=parent, run_to_failure=True))
    assert not run.data.is_running.any()
    assert len(run.real_data) == 4  # the run column is inherited
    assert run.metadata.schema.condition_names == ("hi",)
