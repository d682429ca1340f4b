"""Each bad generator fails the verdict meant for it, and real data passes."""

import numpy as np
import pytest
from scipy.ndimage import uniform_filter1d

from tsdiff_edge import evaluate
from tsdiff_edge.data.simulators.pumps import simulate_fleet

WINDOW = 16
COUNT = 300
REAL, TEST, OTHER = simulate_fleet(20, seed=1), simulate_fleet(8, seed=2), simulate_fleet(COUNT, seed=3)
SPREAD = REAL.values.std(axis=0)


def sample_windows(data, starts=None, count=COUNT):
    starts = np.random.default_rng(0).permutation(data.starts(WINDOW) if starts is None else starts)[:count]
    return {"windows": data.cut(starts, WINDOW), "hi": data.labels(starts, WINDOW)[0][:, 0]}


def transform_windows(generated, change):
    return generated | {"windows": change(generated["windows"])}


def add_noise(values):
    return values + np.random.default_rng(0).normal(size=values.shape) * 0.03 * SPREAD


def test_a_perfect_generator_passes_everything():
    metrics = evaluate(sample_windows(OTHER), REAL, TEST)
    assert metrics["verdict"] == dict.fromkeys(
        ("fidelity", "rules", "diversity", "conditioning", "copying", "usefulness"), "pass"
    )
    assert all(measure["generated"] and measure["gaussian"] for measure in metrics["measures"].values())


def test_overlapping_windows_of_held_out_units_pass():
    metrics = evaluate(sample_windows(simulate_fleet(20, seed=4), count=900), REAL, TEST)
    assert set(metrics["verdict"].values()) == {"pass"}, metrics["advice"]


def test_a_good_file_at_one_hi_is_not_failed_for_lacking_the_others(without_networks):
    starts = OTHER.starts(WINDOW)
    half_worn = starts[OTHER.labels(starts, WINDOW)[0][:, 0] == np.float32(62 / 125)]
    metrics = evaluate(sample_windows(OTHER, half_worn), REAL, TEST)
    assert set(metrics["verdict"].values()) == {"pass"}
    assert metrics["measures"]["predictive"]["generated"] is None


def test_a_replay_fails_copying_and_nothing_else(without_networks):
    metrics = evaluate(sample_windows(REAL, count=45), REAL)
    assert [topic for topic, level in metrics["verdict"].items() if level == "fail"] == ["copying"]
    assert metrics["measures"]["copied_share"]["generated"]["value"] == 1
    assert metrics["verdict"]["usefulness"] == "unknown"


def test_a_shifted_replay_with_slight_noise_fails_copying(without_networks):
    shifted = transform_windows(
        sample_windows(REAL, count=40), lambda values: add_noise(np.roll(values, 5, axis=1))
    )
    assert evaluate(shifted, REAL)["verdict"]["copying"] == "fail"


@pytest.mark.parametrize("perturb", [np.copy, add_noise])
def test_one_window_repeated_fails_diversity(perturb, without_networks):
    repeated = {name: np.repeat(array[:1], 40, axis=0) for name, array in sample_windows(OTHER).items()}
    assert evaluate(transform_windows(repeated, perturb), REAL)["verdict"]["diversity"] == "fail"


def test_smoothed_output_fails_fidelity_and_is_not_taken_for_a_copy():
    metrics = evaluate(
        transform_windows(sample_windows(OTHER), lambda values: uniform_filter1d(values, 3, axis=1)), REAL
    )
    assert (metrics["verdict"]["fidelity"], metrics["verdict"]["copying"]) == ("fail", "pass")
    assert "too smooth" in metrics["advice"]["fidelity"]
    assert all(metrics["measures"][name]["generated"]["value"] > 0.7 for name in ("trees", "cnn"))


def test_shuffled_conditions_fail_conditioning_and_usefulness(without_networks):
    generated = sample_windows(OTHER)
    verdict = evaluate(generated | {"hi": np.roll(generated["hi"], 1)}, REAL, TEST)["verdict"]
    assert (verdict["conditioning"], verdict["usefulness"]) == ("fail", "fail")


def test_output_left_normalised_fails_fidelity():
    normalised = transform_windows(
        sample_windows(OTHER, count=20), lambda values: (values - REAL.values.mean(0)) / SPREAD
    )
    metrics = evaluate(normalised, REAL)
    assert metrics["verdict"]["fidelity"] == "fail"
    assert "scaled back" in metrics["advice"]["fidelity"]


def test_few_unlabelled_windows_get_unknown_instead_of_numbers():
    metrics = evaluate(sample_windows(OTHER, count=20)["windows"], REAL, TEST)
    assert metrics["verdict"] == dict.fromkeys(metrics["verdict"], "unknown") | {
        "copying": "pass",
        "rules": "pass",
    }
    assert metrics["measures"]["trees"]["generated"] is None
