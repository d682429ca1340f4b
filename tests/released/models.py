"""The models that released commits stored in this directory, and their requests. No torch is imported."""

from pathlib import Path

import numpy as np

MODEL_NAMES = {
    1: ("mixture", "regimes", "plant", "vibration", "paper"),
    2: ("mixture", "regimes", "works", "pumps", "batches", "vibration", "paper"),
}
MODELS = [(version, name) for version, names in MODEL_NAMES.items() for name in names]
SEED = 7
# For format 1, statistics.npz holds `compute_sequence_statistics` of these kinds, from commit 731284e.
SEQUENCE_KINDS, SAMPLE_SIZE = ("recordings", "lives", "continued"), 200


def get_model_directory(version, name):
    return Path(__file__).parent / f"format{version}" / name


def load_outputs(version, name):
    """Return the arrays that the release generated, keyed as "bundle windows" or "run lives"."""
    return np.load(get_model_directory(version, name) / "outputs.npz")


def build_requests(name, context):
    """Return the keywords of `generate` for each kind of request that the model `name` supports."""
    requests = {"windows": {"n": 4}, "recordings": {"n": 2, "length": 150}}
    if name in ("mixture", "paper", "pumps"):
        requests["lives"] = {"n": 2, "lives": True}
    if name in ("mixture", "plant", "pumps"):
        requests["continued"] = {"continue_from": context, "length": 30}
    if name == "batches":
        requests["batches"] = {"n": 2, "batches": True}
    if name == "vibration":
        requests["slowed"] = {"n": 2, "rpm": 1650}
    return requests


def assert_same_readings(values, expected, spread):
    """Allow for processors that differ in a float's last bits, which can change a rounded reading."""
    assert values.shape == expected.shape
    assert np.array_equal(np.isnan(values), np.isnan(expected))
    errors = (np.abs(values - expected) / np.maximum(spread, 1e-9))[~np.isnan(expected)]
    assert np.mean(errors > 2e-3) <= 0.02
    assert errors.mean() < 5e-3


def compute_sequence_statistics(generator, request):
    """Return the (2, feature, channel) mean and deviation of per-result features, over `SAMPLE_SIZE` results.

    The features are the mean of every third of a result, its deviation, the RMS of its first differences and
    the fraction of its rows that repeat the previous one.
    """
    features = []
    for padded in generator.generate(seed=SEED, **request | {"n": SAMPLE_SIZE}).values.astype(np.float64):
        values = padded[np.isfinite(padded).all(axis=1)]
        thirds, differences = np.array_split(values, 3), np.diff(values, axis=0)
        dynamics = (
            values.std(axis=0),
            np.sqrt(np.mean(differences**2, axis=0)),
            np.mean(differences == 0, axis=0),
        )
        features.append([*(third.mean(axis=0) for third in thirds), *dynamics])
    return np.array([np.mean(features, axis=0), np.std(features, axis=0)])


def assert_same_distribution(statistics, expected):
    (mean, deviation), (expected_mean, expected_deviation) = statistics, expected
    standard_error = np.hypot(deviation, expected_deviation) / np.sqrt(SAMPLE_SIZE)
    assert (np.abs(mean - expected_mean) <= 4 * standard_error + 1e-6).all()
    np.testing.assert_allclose(deviation[:3], expected_deviation[:3], rtol=0.25, atol=1e-6)


def assert_output_unchanged(generator, version, name, source):
    """Compare `generator` with what the release generated from `source`: "bundle" or "run".

    Format 1's series model is migrated, so its long results keep only their distribution. A run's decoder now
    samples in the compiled kernel, whose rounding changes about one draw in 4,000 and the rows after it.
    """
    outputs = load_outputs(version, name)
    for kind, request in build_requests(name, outputs["past"]).items():
        if version == 1 and kind in SEQUENCE_KINDS:
            expected = np.load(get_model_directory(version, name) / "statistics.npz")[f"{source} {kind}"]
            assert_same_distribution(compute_sequence_statistics(generator, request), expected)
        else:
            values = generator.generate(seed=SEED, **request).values
            expected, spread = outputs[f"{source} {kind}"], generator.metadata.channel_deviations
            if source == "run" and kind == "recordings" and generator.metadata.plant:
                is_changed = np.abs(values - expected) > 2e-3 * np.array(spread)
                assert is_changed.mean(axis=(1, 2)).min() <= 0.02
                values, expected = (array[:, : generator.metadata.window] for array in (values, expected))
            assert_same_readings(values, expected, spread)
