import dataclasses

import numpy as np
import pytest

from tsdiff_edge.data.episodes import assign_normal_classes
from tsdiff_edge.data.metadata import build_metadata
from tsdiff_edge.data.recordings import Recording, Recordings
from tsdiff_runtime.errors import TsdiffError


def build_recordings(*sequences):
    """Every sequence is the text of one recording's labels, such as "a a b"."""
    labels = [sequence.split() for sequence in sequences]
    return Recordings.join([Recording(np.arange(len(row)), {"state": row}, "unit") for row in labels])


@pytest.mark.parametrize(
    ("sequences", "expected"),
    [
        (["OK", "leak leak leak"], "OK"),
        (["1 1 1", "0", "2"], "0"),
        (["none none", "ok", "leak leak leak"], "none"),
        (["run jam jam jam", "run leak leak"], "run"),
        (["run run run jam run run jam run"], "run"),
        (["a a a a a", "b b"], "a"),
        (["a a a", "b b"], ""),
        (["fill heat drain " * 3], ""),
    ],
)
def test_the_normal_class_is_named_so_or_precedes_the_others_or_is_most_frequent(sequences, expected):
    assert assign_normal_classes(build_recordings(*sequences))[0].normal_class == expected


def test_a_setting_overrides_the_normal_class():
    assert assign_normal_classes(build_recordings("ok idle"), ["state=idle"])[0].normal_class == "idle"


@pytest.mark.parametrize(
    ("entry", "message"), [("state=good", "one of: idle, ok"), ("fault=ok", "are: state")]
)
def test_an_unknown_normal_class_is_refused(entry, message):
    with pytest.raises(TsdiffError, match=message):
        assign_normal_classes(build_recordings("ok idle"), [entry])


def test_the_metadata_has_the_longest_episodes_and_the_months():
    data = build_recordings("ok jam ok ok ok jam jam", "jam ok").with_schema(sample_rate=1 / 86400)
    data = dataclasses.replace(data, start_times=np.array([27, 364]) * 86400.0)
    metadata = build_metadata(data, np.ones(9, bool), 2)
    assert metadata.longest_episodes == {"state": (2, 3)}
    assert metadata.trained_months == (0, 1, 11)
