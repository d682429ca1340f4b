"""Fault onsets and the notes on a request. Small released models are given fault classes."""

import json
from functools import cache, partial

import numpy as np
import pytest
from msgspec.structs import replace

from released.models import get_model_directory
from support import assert_refused, run_cli
from tsdiff_runtime import Generator, TsdiffError, read_windows
from tsdiff_runtime.bundle.manifest import Bundle
from tsdiff_runtime.bundle.metadata import Channel, Condition, ConditionTable, ModelMetadata, Schema
from tsdiff_runtime.engines.gaussian.model import SUMMARY_COUNT, LevelDesign, SeriesModel
from tsdiff_runtime.feeds import stream_to
from tsdiff_runtime.inputs import CONDITION

FAULT = Condition("fault", ("leak", "ok"), normal_class="ok")
MOULD = Condition("mould", ("A", "B"), normal_class="A")
# The columns are fault, mould, size and load.
TABLE_ROWS = ((1, 0, 0, 1), (1, 0, 0, 9), (1, 1, 0, 1), (1, 1, 0, 9), (0, 1, 2, 1), (0, 1, 4, 9))


class LeakBackend:
    """Its windows are 0, and 1 during a leak. The series model has no level, so that is the residual."""

    name, description, batch_size, workers = "leak", "marks the windows of a leak", 64, 2

    def run(self, inputs):
        return np.repeat(inputs[CONDITION][:, 1, None, None], 16, axis=1)


def build_gaussian_generator(fault=FAULT):
    schema = Schema("a table", (Channel("x"),), (fault, MOULD, Condition("size"), Condition("load")))
    table = ConditionTable(TABLE_ROWS, (1,) * len(TABLE_ROWS))
    metadata = ModelMetadata(
        schema, 16, table, (1.0,), {}, hop_range=(9, 12), longest_episodes={"fault": (25, 40)}
    )
    shapes = {
        "offset": (1, 1),
        "level": (1, LevelDesign(metadata).column_count, 1),
        "predictor": (1, 0, 1),
        "trend": (1, 1, 1),
        "period": (1,),
        "transition_counts": (1, 1),
        "summaries": (2, 1, SUMMARY_COUNT, 1),
    }
    arrays = {name: np.zeros(shapes.get(name, 0), np.float32) for name in SeriesModel.__dataclass_fields__}
    arrays |= dict.fromkeys(("scale", "spread"), np.ones((1, 1), np.float32))
    return Generator(metadata, LeakBackend(), "", partial(SeriesModel, **arrays))


@cache
def get_plant_bundle():
    return Bundle.read(get_model_directory(2, "works") / "model.tsdiff")


def build_plant_generator(**changes):
    """Return the model whose class `phase` is drawn row by row, with "drain" as its normal class."""
    bundle = get_plant_bundle()
    metadata = bundle.manifest.card
    conditions = (replace(metadata.schema.conditions[0], normal_class="drain"),)
    metadata = replace(metadata, schema=replace(metadata.schema, conditions=conditions), **changes)
    manifest = replace(bundle.manifest, card=metadata)
    return Generator.of_bundle(Bundle(**{**vars(bundle), "manifest": manifest}), "cpu")


def read_labels(stream, name, block_count):
    return np.hstack([next(stream).conditions[name][0] for _ in range(block_count)]).tolist()


@pytest.mark.parametrize("onset", [0, 1, 9, 23, 59])
def test_the_fault_shows_from_the_onset_row_exactly(onset):
    generator, expected = build_gaussian_generator(), np.arange(60) >= onset
    results = generator.generate(5, length=60, fault="leak", onset=onset, seed=0)
    assert (results.values[..., 0] == expected).all()
    assert ((results.conditions["fault"] == "leak") == expected).all()
    stream = generator.stream(4, fault="leak", onset=onset, seed=0)
    assert (np.hstack([next(stream).values[0, :, 0] for _ in range(15)]) == expected).all()


def test_other_conditions_change_at_the_onset_only_where_the_normal_class_never_had_them():
    request = {"fault": "leak", "mould": "B", "size": 3, "load": 5}
    conditions = build_gaussian_generator().generate(length=4, onset=2, **request).conditions
    assert conditions["size"].tolist() == [[0, 0, 3, 3]]
    assert conditions["load"].tolist() == [[5] * 4]
    assert conditions["mould"].tolist() == [["B"] * 4]


def test_a_change_of_class_keeps_the_unrequested_conditions_that_the_new_class_had():
    for seed in range(6):
        stream = build_gaussian_generator().stream(1, fault="ok", seed=seed)
        before = next(stream).conditions
        stream.change(fault="leak")
        after = next(stream).conditions
        assert after["load"] == before["load"]
        assert after["size"] >= 2


def test_a_pending_onset_outlasts_other_changes_and_yields_to_a_change_of_its_class():
    stream, other = (build_gaussian_generator().stream(5, fault="leak", size=3, onset=12) for _ in range(2))
    next(stream), next(other)
    stream.change(load=2)
    assert read_labels(stream, "size", 2) == [0] * 7 + [3] * 3
    other.change(fault="ok", size=0)
    assert read_labels(other, "fault", 3) == ["ok"] * 15


def test_a_class_that_is_drawn_row_by_row_has_an_onset_too(tmp_path, capfd):
    generator, expected = build_plant_generator(), ["drain"] * 21 + ["heat"] * 19
    generator.write(tmp_path / "out.h5", 2, length=40, phase="heat", onset=21)
    results = read_windows(tmp_path / "out.h5")
    assert results.conditions["phase"].tolist() == [expected] * 2
    assert results.origin.request.options["onset"] == "21"
    stream_to(generator, speed=np.inf, rows=40, phase="heat", onset=21)
    lines = capfd.readouterr().out.splitlines()
    assert ["heat" in json.dumps(json.loads(line)) for line in lines] == [name == "heat" for name in expected]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"length": 50, "onset": 50, "fault": "leak"}, "--onset is 50, expected a row below the length, 50"),
        ({"length": 50, "onset": -1, "fault": "leak"}, "expected a row number from 0"),
        ({"length": 50, "onset": 0.5, "fault": "leak"}, "expected a row number from 0"),
        ({"onset": 5, "fault": "leak"}, "--length"),
        ({"fill": np.zeros((20, 1)), "onset": 5, "fault": "leak"}, "does not apply"),
        ({"length": 50, "onset": 5}, "--condition fault=leak"),
        ({"length": 50, "onset": 5, "fault": "ok"}, "only normal classes"),
    ],
)
def test_a_meaningless_onset_is_refused(keywords, message):
    with pytest.raises(TsdiffError, match=message):
        build_gaussian_generator().generate(**keywords)


def test_an_onset_that_could_apply_to_two_conditions_is_refused():
    generator = build_gaussian_generator(Condition("line", ("east", "west"), normal_class="west"))
    with pytest.raises(TsdiffError, match="could change line or mould"):
        generator.generate(length=50, onset=5, line="east", mould="B")


def test_the_command_names_the_option_that_sets_an_unknown_normal_class(tmp_path):
    model = get_model_directory(2, "works") / "model.tsdiff"
    arguments = ("--length", 40, "--condition", "phase=heat", "--onset", 5, "--out", tmp_path / "out.csv")
    assert_refused(run_cli("generate", "--model", model, *arguments), "--normal phase=CLASS")


def test_a_class_that_outlasts_its_longest_episode_is_noted_once(caplog):
    generator = build_gaussian_generator()
    generator.generate(length=100, fault="ok")
    generator.generate(length=100, fault="leak", onset=75)
    assert not caplog.messages
    for _ in range(2):
        generator.generate(length=100, fault="leak", onset=74)
    assert ["fault=leak never lasted over 25 rows" in message for message in caplog.messages] == [True]


def test_a_stream_notes_a_class_when_it_has_lasted_too_long(caplog):
    stream = build_gaussian_generator().stream(25, fault="ok")
    next(stream)
    stream.change(fault="leak")
    next(stream)
    assert not caplog.messages
    next(stream)
    assert "never lasted over 25 rows" in caplog.text


def test_dates_in_a_month_without_training_rows_are_noted(caplog):
    generator = build_plant_generator(trained_months=(2, 3))
    day_rows = round(86400 * generator.metadata.schema.sample_rate)
    generator.create_job(length=61 * day_rows, start="2027-03-01T00:00")
    assert not caplog.messages
    generator.create_job(length=61 * day_rows + 1, start="2027-03-01T00:00")
    assert "has rows in March, April, and none in May." in caplog.text
