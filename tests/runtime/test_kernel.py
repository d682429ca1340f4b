"""The compiled decoder on its own: its arithmetic, its constraint tables and its cache."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tsdiff_runtime.bundle.autoregressive import LOOKAHEAD_ROWS, PlantMetadata, QuantizedColumn
from tsdiff_runtime.bundle.metadata import Channel, Condition, ConditionTable, ModelMetadata, Schema
from tsdiff_runtime.engines.autoregressive.decoder.compiled import CompiledDecoder
from tsdiff_runtime.engines.autoregressive.decoder.interface import DecoderInputs, count_covariates
from tsdiff_runtime.engines.autoregressive.decoder.weights import check_weights, list_weight_shapes
from tsdiff_runtime.engines.autoregressive.kernel import jit
from tsdiff_runtime.engines.autoregressive.kernel.layout import BIN_COUNT
from tsdiff_runtime.engines.autoregressive.quantization import dequantize_values
from tsdiff_runtime.rules import Exclusive, Function, Limits, Meter, Order, Tie

ROW_COUNT = 12
COLUMNS = (
    QuantizedColumn("mode", "condition", levels=(0, 1)),
    QuantizedColumn("valve", levels=(0, 1)),
    QuantizedColumn("bypass", levels=(0, 5)),
    QuantizedColumn("x", step=0.5, origin=100),
    QuantizedColumn("y", step=0.75, origin=95),
    QuantizedColumn("z"),
    QuantizedColumn("stage", levels=(100, 104, 108, 112, 116)),
)
LOW, HIGH = (
    np.zeros(len(COLUMNS)),
    np.array([len(column.levels) - 1 if column.levels else 31 for column in COLUMNS]),
)


def create_decoder(*rules):
    """Return a decoder with random weights, whose columns range from `LOW` to `HIGH`, and its metadata."""
    schema = Schema("test", tuple(Channel(c.name) for c in COLUMNS[1:]), (Condition("mode", ("off", "on")),))
    plant, table = PlantMetadata(COLUMNS, 0.15), ConditionTable(((0,), (1,)), (1, 1))
    metadata, rng = (
        ModelMetadata(schema, 16, table, (1.0,) * 6, {}, rules=rules, plant=plant),
        np.random.default_rng(0),
    )
    # Neither width is a multiple of the vectors' size.
    weights = {
        name: rng.normal(0, 0.1, shape) for name, shape in list_weight_shapes(metadata, 50, 20).items()
    }
    for name, value in (
        *(("low", LOW), ("high", HIGH), ("max_step", 31), ("max_level_step", 100), ("median_step", 2)),
        *(("median_residual", 1), ("bin_start", np.arange(BIN_COUNT) - 0.5), ("bin_width", 1)),
    ):
        weights[name][:] = value
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    check_weights(weights, metadata)
    return CompiledDecoder(metadata, weights), metadata


def create_inputs(metadata, result_count):
    rng, shape = np.random.default_rng(1), (result_count, ROW_COUNT + LOOKAHEAD_ROWS, len(COLUMNS))
    uniforms, covariates = (
        rng.random((result_count, 2, *shape[1:])),
        np.ones((*shape[:2], count_covariates(metadata))),
    )
    return DecoderInputs(
        rng.uniform(-1, 1, shape), None, uniforms, covariates, HIGH / 2, HIGH / 2, np.zeros(shape[:2], bool)
    )


def sample_columns(*rules, observed=None):
    """Return (result, row) physical values by name, straight from the kernel and so without any repair."""
    decoder, metadata = create_decoder(*rules)
    inputs = create_inputs(metadata, 40)._replace(observed=observed)
    values = decoder.decode_rows(decoder.create_memory(40), inputs, range(ROW_COUNT))
    return {column.name: dequantize_values(column, values[..., i]) for i, column in enumerate(COLUMNS)}


@pytest.mark.parametrize(
    "rule",
    [
        Order("y", "x", strict=False, exempt_classes=(("mode", "off"),)),
        Order("valve", "bypass", strict=True),
        Exclusive("valve", ("bypass",), one_hot=True),
        Tie("z", "valve"),
        Meter("z", restart=2),
        Limits("z", 10, 20, only_class=("mode", "on")),
        Function("z", ("x", "y"), 1.0, 15, weights=(0.5, -0.5)),
        Function("z", ("x", "y"), 1.0, 20, powers=(1, -1)),
        Function("z", ("x",), 1.0, knots=((100, 0), (105, 30), (116, 3))),
        Function("stage", ("x",), 2.6, weights=(1,)),
    ],
    ids=str,
)
def test_sampled_values_obey_a_rule_in_its_classes(rule):
    def find_violations(columns):
        return rule.find_violations(columns), (columns["mode"] == 1) | (not rule.is_scoped)

    violations, applies = find_violations(sample_columns())
    assert violations[applies].any()
    violations, applies = find_violations(sample_columns(rule))
    assert not violations[applies].any()
    assert violations[~applies].any() == rule.is_scoped


def test_a_later_column_bounds_an_earlier_one_where_it_is_observed():
    observed = np.full((ROW_COUNT + LOOKAHEAD_ROWS, len(COLUMNS)), np.nan)
    observed[::2, 4] = 13  # 104.75
    columns = sample_columns(Order("x", "y", strict=True), observed=observed)
    assert columns["x"][:, ::2].max() == 104.5
    assert columns["x"][:, 1::2].max() > 105


def test_a_result_is_identical_in_any_group_and_any_number_of_calls():
    decoder, metadata = create_decoder()
    inputs, memory = create_inputs(metadata, 23), decoder.create_memory(23)
    expected = decoder.decode_rows(memory, inputs, range(ROW_COUNT))
    for group in (slice(0, 1), slice(2, 7), slice(17, 23)):
        selected = DecoderInputs(*(x[group] if np.ndim(x) > 1 else x for x in inputs))
        actual_memory = decoder.create_memory(len(selected.coarse))
        parts = [
            decoder.decode_rows(actual_memory, selected, rows) for rows in (range(5), range(5, ROW_COUNT))
        ]
        np.testing.assert_array_equal(np.hstack(parts), expected[group])
        assert actual_memory.tobytes() == memory[group].tobytes()


@pytest.mark.parametrize("rows", [range(ROW_COUNT + 1), range(-1, 3)])
def test_rows_beyond_the_inputs_are_refused(rows):
    decoder, metadata = create_decoder()
    with pytest.raises(ValueError, match=f"expected rows from 0 to {ROW_COUNT}"):
        decoder.decode_rows(decoder.create_memory(1), create_inputs(metadata, 1), rows)


def add_one(number):
    return number + 1


def call_and_count_compilations():
    function: Any = jit.compile_entry_point(add_one)
    assert function(1) == 2
    return sum(function.stats.cache_misses.values())


def test_the_cache_is_used_until_it_is_damaged_or_any_source_file_changes(tmp_path, monkeypatch):
    sources = shutil.copytree(Path(jit.__file__).parent, tmp_path / "kernel")
    monkeypatch.setattr(jit, "__file__", str(sources / "jit.py"))
    monkeypatch.setenv("TSDIFF_EDGE_CACHE", str(tmp_path / "cache"))
    assert [call_and_count_compilations() for _ in range(2)] == [1, 0]
    (entry,) = (tmp_path / "cache").glob("*.kernel")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [call_and_count_compilations() for _ in range(2)] == [1, 0]
    (sources / "mixture.py").write_text("")
    assert call_and_count_compilations() == 1


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch, caplog):
    (tmp_path / "cache").write_text("a file where the directory should be")
    monkeypatch.setenv("TSDIFF_EDGE_CACHE", str(tmp_path / "cache"))
    assert [call_and_count_compilations() for _ in range(2)] == [1, 1]
    assert "was not saved" in caplog.text


def test_only_a_plants_model_imports_numba(bundle, plant_bundle):
    script = (
        "import sys; from tsdiff_runtime import Generator\n"
        "for path in sys.argv[1:]:\n"
        "    Generator.load(path, 'cpu').generate(length=40)\n"
        "    print('numba' in sys.modules)\n"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, bundle, plant_bundle], capture_output=True, text=True, check=True
    )
    assert result.stdout.split() == ["False", "True"]
