import subprocess
import sys
from inspect import signature

import numpy as np
import pytest

from tsdiff_runtime import Generator, TsdiffError
from tsdiff_runtime.request import GenerationRequest, list_flags

RELEASED_KEYWORDS = [
    "n",
    "hi",
    "length",
    "lives",
    "batches",
    "continue_from",
    "fill",
    "start",
    "inject",
    "seed",
    "shard",
    "extrapolate",
    "conditions",
]


@pytest.mark.parametrize(
    ("method", "positional"),
    [
        (Generator.generate, ["self", "n"]),
        (Generator.create_job, ["self", "n"]),
        (Generator.write, ["self", "path", "n"]),
    ],
)
def test_help_lists_and_describes_every_keyword(method, positional):
    parameters = signature(method).parameters
    assert [
        name for name, parameter in parameters.items() if parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    ] == positional
    for name in RELEASED_KEYWORDS:
        assert name in parameters
        assert f" {name}: " in method.__doc__


def test_every_keyword_has_a_command_line_option():
    flags = list_flags()
    assert sorted(flags) == sorted([*RELEASED_KEYWORDS, "onset"])
    assert flags["length"][1] == int | None
    assert flags["shard"][1] == str | None


def test_the_declaration_imports_without_numpy():
    script = "import sys, tsdiff_runtime.request; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("keywords", "kind", "count"),
    [
        ({}, "windows", 256),
        ({"length": np.int64(5)}, "recordings", 1),
        ({"lives": True}, "lives", 100),
        ({"batches": True}, "batches", 20),
        ({"continue_from": "a.csv", "length": 5, "n": 3}, "continued", 3),
        ({"fill": "a.csv"}, "filled", 1),
    ],
)
def test_the_keywords_select_the_kind_and_its_default_count(keywords, kind, count):
    request = GenerationRequest(**keywords)
    assert (request.kind, request.count) == (kind, count)


def test_shards_partition_the_results():
    shards = [
        GenerationRequest(seed=0, shard=shard).select_indices(10)
        for shard in ("0/3", (1, 3), np.array([2, 3]))
    ]
    assert shards == [range(3), range(3, 6), range(6, 10)]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lives": True, "length": 9}, "--length does not apply"),
        ({"fill": "a.csv", "length": 9}, "--length does not apply"),
        ({"lives": True, "fill": "a.csv"}, "only one of"),
        ({"length": 0}, "--length must be"),
        ({"n": 2.5}, "-n must be"),
        ({"shard": (0, 2)}, "needs --seed"),
        ({"shard": "half", "seed": 0}, "takes I/N"),
        ({"shard": 2, "seed": 0}, "two whole numbers"),
    ],
)
def test_contradictory_or_invalid_keywords_are_refused(keywords, message):
    with pytest.raises(TsdiffError, match=message):
        GenerationRequest(**keywords)
