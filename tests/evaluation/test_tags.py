"""The table of tags ranks the wrong ones first, and the verdicts name them."""

import numpy as np
import pytest

from tsdiff_edge import Recording, Recordings, evaluate

NAMES = ["feed", "speed", "level", "valve"]


def simulate_windows(seed, count, correlation):
    """`valve` follows `speed` with this `correlation`, and `level` is rounded to whole numbers."""
    values = np.random.default_rng(seed).normal(size=(count, 16, 4))
    values[..., 3] = correlation * values[..., 1] + np.sqrt(1 - correlation**2) * values[..., 3]
    values[..., 0] = 50 + 2 * values[..., 0]
    values[..., 2] = values[..., 2].round()
    return values


def test_a_lost_correlation_is_named_by_its_two_tags(without_networks):
    real = Recordings.join(list(map(Recording, simulate_windows(0, 100, 0.9))), NAMES)
    metrics = evaluate(simulate_windows(1, 100, 0), real)
    tags = {tag["name"]: tag for tag in metrics["tags"]}
    assert metrics["verdict"]["fidelity"] == "fail"
    assert "of speed and valve" in metrics["advice"]["fidelity"]
    assert set(list(tags)[:2]) == {"speed", "valve"}
    assert tags["speed"]["partner"] == "valve"
    assert tags["speed"]["correlation"] == pytest.approx([0.9, 0], abs=0.1)
    assert tags["feed"]["level"] == pytest.approx([50, 50], abs=0.2)
    assert tags["feed"]["spread"] == pytest.approx([2, 2], rel=0.06)
    assert tags["feed"]["steps"] == pytest.approx([8**0.5, 8**0.5], rel=0.06)
    assert tags["level"]["repeats"] == pytest.approx([0.27, 0.27], abs=0.04)
