"""Perturbed copies are detected, and new windows of the same machine are not."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

from tsdiff_edge.data.load import load_recordings
from tsdiff_edge.evaluation.copying import CopyCheck
from tsdiff_edge.evaluation.reference import Reference

WINDOW, ROWS = 48, 3000


def simulate_smooth(rng, rows):
    return gaussian_filter1d(rng.normal(size=(rows, 4)), 6, axis=0)


def simulate_noise(rng, rows):
    return rng.normal(size=(rows, 4))


def simulate_switching(rng, rows):
    return np.cumsum(rng.random((rows, 4)) < 0.06, axis=0) % 2 + rng.normal(0, 0.01, (rows, 4))


def simulate_cycle(rng, rows):
    return np.sin(np.arange(rows)[:, None] * 2 * np.pi / 60 * np.arange(1, 5)) + 0.3 * simulate_smooth(
        rng, rows
    )


def simulate_mostly_idle(rng, rows):
    return (np.arange(rows) % 500 < 120)[:, None] * (1 + simulate_smooth(rng, rows))


@pytest.mark.parametrize(
    "simulate", [simulate_smooth, simulate_noise, simulate_switching, simulate_cycle, simulate_mostly_idle]
)
def test_perturbed_copies_fail_and_new_windows_pass(simulate):
    rng = np.random.default_rng(0)
    real, new = (load_recordings(simulate(rng, rows)) for rows in (ROWS, 4 * ROWS))
    reference, spread = Reference(real, np.ones(ROWS, bool), WINDOW), real.values.std(axis=0)
    check, template = CopyCheck(reference), reference.cut_sample(reference.draw_starts(0, 150))
    copies, fresh = (data.cut(rng.choice(data.starts(WINDOW), 150), WINDOW) for data in (real, new))
    noise = 0.1 * spread * rng.normal(size=copies.shape)

    def get_copied_fraction(values):
        return check(reference.build_paired_sample(template, values)).fraction

    assert (
        min(
            map(
                get_copied_fraction,
                (copies + noise, copies + spread, 1.05 * copies, np.roll(copies, 9, axis=1)),
            )
        )
        > 0.1
    )
    assert max(get_copied_fraction(fresh), get_copied_fraction(fresh + noise)) <= 0.03


def test_the_level_that_all_vibration_shares_does_not_make_new_windows_copies():
    rng, time = np.random.default_rng(0), np.arange(ROWS)

    def draw_noise(size, deviation):  # as through an AC coupling
        return np.diff(rng.normal(0, deviation, size), axis=1, prepend=0, append=0)[:, 1:-1]

    real = load_recordings((np.sin(2 * np.pi * time / 12) + draw_noise((1, ROWS + 1), 0.05)[0])[:, None])
    reference = Reference(real, np.ones(ROWS, bool), WINDOW)
    phases = 2 * np.pi * (time[:WINDOW] / 12 + rng.random((150, 1)))
    new = np.sin(phases) + draw_noise((150, WINDOW + 1), 0.3)
    template = reference.cut_sample(reference.draw_starts(0, 150))
    assert not CopyCheck(reference)(
        reference.build_paired_sample(template, new[..., None].astype(np.float32))
    ).exceeds_limit


def test_a_level_that_most_real_segments_match_does_not_make_new_windows_copies():
    rng, time = np.random.default_rng(0), np.arange(ROWS)
    drift = 0.05 * np.sin(2 * np.pi * time / 700)
    real = load_recordings((np.sin(2 * np.pi * time / 12) + drift + rng.normal(0, 0.02, ROWS))[:, None])
    reference = Reference(real, np.ones(ROWS, bool), WINDOW)
    noise = rng.normal(0, 0.4, (400, WINDOW))
    new = (
        np.sin(2 * np.pi * (time[:WINDOW] / 12 + rng.random((400, 1)))) + noise - noise.mean(axis=1)[:, None]
    )
    template = reference.cut_sample(reference.draw_starts(0, 400))
    sample = reference.build_paired_sample(template, new[..., None].astype(np.float32))
    assert not CopyCheck(reference)(sample).exceeds_limit


def test_noisy_copies_of_vibration_are_found_without_a_level():
    rng = np.random.default_rng(0)
    reference = Reference(
        load_recordings(np.diff(rng.normal(size=(ROWS + 1, 1)), axis=0)), np.ones(ROWS, bool), WINDOW
    )
    template = reference.cut_sample(reference.draw_starts(0, 150))
    copies = reference.data.cut(reference.draw_starts(1, 150), WINDOW) + rng.normal(
        0, 0.2, template.values.shape
    )
    assert CopyCheck(reference)(
        reference.build_paired_sample(template, copies.astype(np.float32))
    ).exceeds_limit


def test_near_copies_of_a_short_smooth_table_are_found_among_new_windows():
    rng = np.random.default_rng(0)
    real = load_recordings(simulate_smooth(rng, 800))
    reference = Reference(real, np.ones(800, bool), WINDOW)
    starts, values = reference.draw_starts(0, 200), simulate_smooth(rng, 200 * WINDOW).reshape(200, WINDOW, 4)
    values[:60] = 0.97 * real.cut(starts[:60], WINDOW) + 0.25 * values[:60]
    result = CopyCheck(reference)(reference.build_paired_sample(reference.cut_sample(starts), values))
    assert result.fraction == pytest.approx(0.3, abs=0.1)
