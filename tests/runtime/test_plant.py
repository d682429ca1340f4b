"""A plant's model on the device: its rules, its timetable, and every kind of request."""

import csv
import json
import zipfile

import numpy as np
import pytest

from plants import CURRENT_BY_PHASE, WINDOW, simulate_plant_table, write_table
from support import run_cli
from tsdiff_runtime import Generator, TsdiffError, read_windows
from tsdiff_runtime.bundle.manifest import Bundle, compute_sha256, pack_arrays, unpack_arrays
from tsdiff_runtime.engines.autoregressive.chains import ChainBatch
from tsdiff_runtime.engines.autoregressive.quantization import dequantize_values
from tsdiff_runtime.rules import split_channels

MONDAY_MIDNIGHT = "2027-03-01T00:00"


@pytest.fixture(scope="module")
def generator(plant_bundle):
    return Generator.load(plant_bundle, "cpu")


def get_channels(windows):
    return split_channels(windows.values, windows.channels)


def are_equal(first, second):
    return np.array_equal(first, second, equal_nan=True)


@pytest.mark.parametrize("request_options", [{"n": 300}, {"n": 8, "length": 600}])
def test_every_row_obeys_the_rules(generator, request_options):
    channels = get_channels(generator.generate(seed=0, **request_options))
    is_stopped = channels["running"] == 0
    assert set(np.unique(channels["running"])) == {0, 1}
    assert 0.35 < is_stopped.mean() < 0.65
    assert np.array_equal(channels["speed"] == 0, is_stopped)
    assert channels["speed"].min() == 0
    assert np.array_equal(np.isnan(channels["efficiency"]), is_stopped)
    assert (channels["temp_min"] < channels["temp_max"]).all()
    assert (
        np.abs(np.diff(channels["temp_min"])).max()
        <= 1.5 * np.abs(np.diff(simulate_plant_table()["temp_min"])).max() + 0.02
    )
    assert (channels["firmware"] == 4.2).all()
    assert np.array_equal(channels["power"], channels["power"].round(1))

    increments = np.diff(channels["energy"])
    assert channels["energy"].min() > 1000000000.0
    assert np.abs(increments - 2.5 * channels["power"][:, 1:]).max() <= 2

    angles = channels["direction"]
    angle_steps = (np.diff(angles) + 180) % 360 - 180
    assert angles.min() >= 0
    assert angles.max() <= 359
    assert 0.2 < np.mean(angles > 180) < 0.5
    assert np.abs(angle_steps[np.abs(np.diff(angles)) > 180]).mean() < 20  # it crosses north by small steps


def test_a_state_changes_within_a_window_and_can_be_requested(generator):
    windows = generator.generate(200, seed=0)
    phases = windows.conditions["phase"]
    assert phases.shape == (200, WINDOW)
    assert np.mean((phases != phases[:, :1]).any(axis=1)) > 0.8
    assert (
        np.mean(np.abs(get_channels(windows)["current"] - np.vectorize(CURRENT_BY_PHASE.get)(phases)) < 1.5)
        > 0.9
    )

    requested = generator.generate(50, phase="heat", seed=0)
    assert (requested.conditions["phase"] == "heat").all()
    assert np.median(get_channels(requested)["current"]) == pytest.approx(40, abs=1)


def test_a_schedule_drives_a_recording(generator):
    schedule = np.repeat(["drain", "fill", "heat"] * 3, 10)
    windows = generator.generate(4, length=90, phase=schedule, seed=0)
    assert (windows.conditions["phase"] == schedule).all()
    assert (
        np.mean(np.abs(get_channels(windows)["current"] - np.vectorize(CURRENT_BY_PHASE.get)(schedule)) < 1.5)
        > 0.85
    )
    with pytest.raises(TsdiffError, match="phase has 90 values, and there are 80 rows"):
        generator.generate(length=80, phase=schedule)


@pytest.mark.parametrize(("start", "hour"), [(MONDAY_MIDNIGHT, 0), ("2027-03-03T15:00", 15)])
def test_dated_rows_follow_the_timetable(generator, start, hour):
    running = get_channels(generator.generate(8, length=192, start=start, seed=0))["running"]
    hours = (hour + np.arange(192) / 4) % 24
    assert np.mean(running == ((hours >= 6) & (hours < 18))) > 0.95


def test_a_stream_changes_on_its_next_row_and_its_meter_continues(generator):
    stream = generator.stream(5, phase="fill", seed=0)
    before = next(stream)
    stream.change(phase="heat")
    after = next(stream)
    assert (before.conditions["phase"] == "fill").all()
    assert (after.conditions["phase"] == "heat").all()
    assert after.first_row == 5
    assert 0 < get_channels(after)["energy"][0, 0] - get_channels(before)["energy"][0, -1] < 200


@pytest.fixture
def day_table():
    return {name: column[96:192].astype(str) for name, column in simulate_plant_table().items()}


def test_a_gap_is_imputed_between_its_ends(generator, day_table, tmp_path):
    real = {name: day_table[name].astype(float) for name in ("energy", "temp_max")}
    for name in ("power", "energy", "temp_max"):
        day_table[name][40:50] = ""
    filled = generator.generate(5, fill=write_table(tmp_path / "day.csv", day_table), seed=0)
    channels, observed_rows = get_channels(filled), np.r_[:40, 50:96]
    assert (channels["energy"][:, observed_rows] == real["energy"][observed_rows]).all()
    assert (np.diff(channels["energy"]) > 0).all()
    assert np.abs(channels["temp_max"] - real["temp_max"]).mean(axis=0).max() < 1
    assert len(np.unique(channels["power"][:, 45])) > 1
    assert (filled.conditions["phase"] == day_table["phase"]).all()
    assert filled.times[0, 0] == np.datetime64("2025-03-04T00:00")


@pytest.fixture
def fortnight_table():
    return {
        name: column[:1344].astype(str)
        for name, column in simulate_plant_table().items()
        if name != "efficiency"
    }


def test_a_fill_decodes_only_near_its_gaps(generator, fortnight_table, tmp_path, monkeypatch):
    fortnight_table["efficiency"] = np.full(1344, "80.0")
    real = fortnight_table["temp_max"].astype(float)
    for rows in (slice(500, 505), slice(1000, 1005)):
        fortnight_table["temp_max"][rows] = ""
    decode_rows, row_counts = ChainBatch._decode, []
    monkeypatch.setattr(
        ChainBatch, "_decode", lambda *args: row_counts.append(len(args[2])) or decode_rows(*args)
    )
    channels = get_channels(
        generator.generate(4, fill=write_table(tmp_path / "a.csv", fortnight_table), seed=0)
    )
    assert 10 < sum(row_counts) < 100
    assert np.abs(channels["temp_max"] - real).max() < 2
    assert len(np.unique(channels["temp_max"][:, 1002])) > 1
    assert (channels["energy"] == fortnight_table["energy"].astype(float)).all()
    assert (channels["firmware"] == 4.2).all()


def test_a_long_fill_does_not_depend_on_its_block_size(generator, fortnight_table, tmp_path, monkeypatch):
    table = {name: column[:300] for name, column in fortnight_table.items()}
    table["energy"][150:] = (table["energy"][150:].astype(int) - 10**6).astype(str)  # the meter was replaced
    for rows in (slice(40), slice(50, 130), slice(200, 220), slice(250, 300)):
        table["energy"][rows] = ""
    path = write_table(tmp_path / "a.csv", table)
    expected = generator.generate(2, fill=path, seed=0)
    assert (np.delete(np.diff(get_channels(expected)["energy"]), 149, axis=1) > 0).all()
    monkeypatch.setattr("tsdiff_runtime.engines.base.TASK_VALUES", 100)
    monkeypatch.setattr(generator.engine, "chunk_rows", 30)
    blocks = [block.values for block in generator.create_job(2, fill=path, seed=0).blocks]
    assert len(blocks) == 20
    assert are_equal(np.hstack(blocks).reshape(expected.values.shape), expected.values)


def test_a_file_of_states_alone_drives_the_machine_and_its_gaps_are_sampled(generator, day_table, tmp_path):
    day_table["phase"][30:90] = ""
    path = write_table(tmp_path / "a.csv", {name: day_table[name] for name in ("time", "phase")})
    windows, observed_rows = generator.generate(4, fill=path, seed=0), day_table["phase"] != ""
    phases = windows.conditions["phase"]
    assert (phases[:, observed_rows] == day_table["phase"][observed_rows]).all()
    assert (phases[:, 30:90] != phases[0, 30:90]).any()
    assert (
        np.mean(np.abs(get_channels(windows)["current"] - np.vectorize(CURRENT_BY_PHASE.get)(phases)) < 1.5)
        > 0.85
    )


def test_a_stream_continues_from_the_date_of_its_context(generator, day_table, tmp_path):
    path = write_table(tmp_path / "a.csv", {name: column[:60] for name, column in day_table.items()})
    block = next(generator.stream(24, continue_from=path, seed=0))
    assert block.times[0, 0] == np.datetime64("2025-03-04T15:00")
    assert are_equal(block.values, generator.generate(length=24, continue_from=path, seed=0).values)


def test_inspect_describes_how_rows_are_generated(plant_bundle):
    text = run_cli("inspect", plant_bundle).stdout
    for phrase in ("time of day", "unless given: phase.", "as increments: energy."):
        assert phrase in text


@pytest.mark.parametrize("missing_channel", ["temp_min", "temp_max"])
def test_a_sampled_reading_keeps_its_order_with_an_observed_one(
    generator, day_table, tmp_path, missing_channel
):
    del day_table[missing_channel]
    channels = get_channels(generator.generate(8, fill=write_table(tmp_path / "a.csv", day_table), seed=0))
    assert (channels["temp_min"] < channels["temp_max"]).all()


def test_observed_channels_drive_the_others(generator, day_table, tmp_path):
    """The machine is started at night, against its timetable."""
    inputs = {
        "time": day_table["time"],
        **{name: np.roll(day_table[name], 12) for name in ("running", "speed")},
    }
    channels = get_channels(generator.generate(8, fill=write_table(tmp_path / "inputs.csv", inputs), seed=0))
    assert np.median(np.abs(channels["power"] - (channels["speed"] / 30 + 2))[:, 72:84]) < 2


def test_an_observed_channel_selects_the_matching_latent_regimes(plant_bundle):
    metadata, condition_inputs = Bundle.read(plant_bundle).manifest.card, []
    index = [column.name for column in metadata.plant.columns].index("temp_min")
    centres, column = np.array(metadata.plant.regime_centres)[:, index], metadata.plant.columns[index]

    def compute_mean_centre(standardized):
        with Generator.load(plant_bundle, "cpu") as generator:
            run = generator.backend.run
            generator.backend.run = lambda inputs: condition_inputs.append(inputs["condition"]) or run(inputs)
            observed = np.full((4 * metadata.window, len(metadata.schema.channels)), np.nan)
            level = dequantize_values(column, np.array(column.mean + standardized * column.deviation).round())
            observed[:, metadata.schema.channel_names.index("temp_min")] = level
            condition_inputs.clear()
            generator.generate(32, fill=observed, seed=0)
        return np.mean(condition_inputs[0][:, -len(centres) :] @ centres)

    assert compute_mean_centre(-2) < centres.min() / 2 < 0 < centres.max() / 2 < compute_mean_centre(2)


def test_a_forecast_continues_from_the_last_row(generator, day_table, tmp_path):
    context = {name: column[:60] for name, column in day_table.items()}
    channels = get_channels(
        generator.generate(16, length=24, continue_from=write_table(tmp_path / "a.csv", context), seed=0)
    )
    assert np.abs(channels["temp_max"][:, 0] - float(context["temp_max"][-1])).mean() < 1.5
    assert np.median(channels["energy"][:, 0] - float(context["energy"][-1])) == pytest.approx(130, abs=15)
    assert (
        channels["running"][:, :10].mean() > 0.9 > 0.1 > channels["running"][:, 14:].mean()
    )  # it stops at 18:00


def test_the_command_writes_a_week_without_torch(plant_bundle, tmp_path):
    output_path = tmp_path / "week.csv"
    options = "--model", plant_bundle, "--length", 672, "--start", MONDAY_MIDNIGHT, "--seed", 1
    result = run_cli("generate", *options, "--out", output_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    assert " torch" not in result.stderr
    rows = list(csv.DictReader(output_path.read_text().splitlines()))
    assert len(rows) == 672
    assert rows[-1]["time"].startswith("2027-03-07")
    assert {row["efficiency"] for row in rows if not float(row["running"])} == {""}
    assert run_cli("generate", *options, "--out", tmp_path / "week.h5").returncode == 0
    assert get_channels(read_windows(tmp_path / "week.h5"))["energy"][0].tolist() == [
        float(r["energy"]) for r in rows
    ]


def change_weights(name, change):
    def corrupt(members, _):
        weights = unpack_arrays(members["decoder.npz"])
        members["decoder.npz"] = pack_arrays(weights | {name: change(weights[name])})

    return corrupt


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda members, _: members.update({"decoder.npz": members["known_answer.npz"]}),
            "missing or unknown",
        ),
        (lambda members, _: members.pop("decoder.npz"), "'decoder.npz' is missing"),
        (change_weights("row_weight", lambda array: array[:, 1:]), "`row_weight.shape` is"),
        (change_weights("trunk_weight", lambda array: array[0]), "`trunk_weight.shape` is"),
        (change_weights("head_bias", lambda array: array + np.nan), r"`head_bias` is \[nan\]"),
        (change_weights("median_step", lambda array: 0 * array), r"`median_step` is \[0.0\]"),
        (lambda _, plant: plant["columns"][1].update(name="other"), r"columns\[1\]\.name` is 'other'"),
        (lambda _, plant: plant["moments"]["terms"][1]["axes"][0].update(index=99), "index` is 99"),
        (lambda _, plant: plant["moments"]["terms"][0]["table"][0].pop(), r"moments.terms\[\].table"),
        (lambda _, plant: plant.update(hours=[1.0]), "`hours` has 1 fractions"),
    ],
)
def test_a_bundle_with_inconsistent_members_is_refused(plant_bundle, tmp_path, corrupt, message):
    with zipfile.ZipFile(plant_bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    corrupt(members, manifest["card"]["plant"])
    manifest["checksums"] = {name: compute_sha256(content) for name, content in members.items()}
    with zipfile.ZipFile(tmp_path / "a.tsdiff", "w") as archive:
        for name, content in {"manifest.json": json.dumps(manifest), **members}.items():
            archive.writestr(name, content)
    with pytest.raises(TsdiffError, match=message):
        Generator.load(tmp_path / "a.tsdiff", "cpu")
