"""The latent regimes' Markov chain, from a fit to known labels through to sampled paths."""

import msgspec
import numpy as np
import pytest

from tsdiff_edge.estimators.regime_chain import fit_state_chain
from tsdiff_runtime.bundle.autoregressive import PlantMetadata, QuantizedColumn
from tsdiff_runtime.engines.autoregressive.regime_chain import LatentRegimeChain

STEP, RESULT_COUNT = 4, 40


def fit_plant(*timelines, keeps_trends=True):
    """Every timeline has (row,) levels, whose integer parts are the regimes."""
    levels, bounds = np.concatenate(timelines), np.cumsum([0, *map(len, timelines)])
    chain = fit_state_chain(levels.astype(int), levels[:, None], bounds, STEP, 2 * STEP, keeps_trends)
    per_regime = ((1.0,),) * (int(levels.max()) + 1)
    return PlantMetadata(
        (QuantizedColumn("x"),),
        0.1,
        regime_centres=per_regime,
        regime_metric=((1.0,),),
        regime_deviations=per_regime,
        state_regimes=tuple(chain.regimes.tolist()),
        state_transitions=chain.list_transitions(),
    )


def sample_paths(timelines, step_count, get_weights=None, **options):
    """Return (result, step) regimes. The regimes' weights are their frequencies, or `get_weights(step)`."""
    chain, labels = LatentRegimeChain(fit_plant(*timelines, **options)), np.concatenate(timelines).astype(int)
    weights = [
        np.tile(get_weights(step) if get_weights else np.bincount(labels) / len(labels), (RESULT_COUNT, 1))
        for step in range(step_count)
    ]
    rngs = [np.random.default_rng(index) for index in range(RESULT_COUNT)]
    states = [chain.sample_first_states(weights[0], (np.arange(RESULT_COUNT) + 0.5) / RESULT_COUNT)]
    for step in range(1, step_count):
        states.append(chain.sample_next_states(states[-1], weights[step - 1], weights[step], rngs))
    return chain.regimes[np.transpose(states)]


def test_a_decline_never_runs_backwards_not_even_through_a_standstill():
    levels = np.linspace(6.99, 1, 480)
    levels[[*range(40, 52), *range(360, 372)]] = 0
    paths = sample_paths([levels], 100)
    assert all((np.diff(path[path > 0]) <= 0).all() for path in paths)
    assert (paths[:, 0] - paths[:, -1]).mean() > 1.5


def test_a_cycle_keeps_its_direction_and_its_frequencies():
    paths = sample_paths([np.tile(np.repeat([0.0, 1, 2], [40, 16, 24]), 6)], 200)
    assert set(np.diff(paths).ravel() % 3) == {0, 1}
    assert np.bincount(paths.ravel()) / paths.size == pytest.approx([0.5, 0.2, 0.3], abs=0.04)


def test_the_trend_of_a_life_does_not_go_on_at_constant_conditions():
    paths = sample_paths([np.linspace(5.99, 0, 240)], 100, keeps_trends=False)
    assert np.abs(np.diff(paths)).max() == 1
    assert paths[:, 50:].mean() == pytest.approx(2.5, abs=0.6)


MACHINES = [offset + np.tile(np.repeat([0.0, 1], 12), 10) for offset in (0, 2)]


def test_a_recording_keeps_its_machine_while_the_conditions_drift():
    def get_weights(step):
        return 0.25 + np.array([1, 1, -1, -1]) * step / 400

    paths = sample_paths(MACHINES, 60, get_weights)
    assert (paths // 2 == paths[:, :1] // 2).all()
    assert set(paths.ravel()) == {0, 1, 2, 3}


def test_a_recording_leaves_a_regime_at_once_if_a_new_class_never_had_it():
    paths = sample_paths(MACHINES, 20, lambda step: np.repeat([step < 10, step >= 10], 2) / 2)
    assert (paths // 2 == (np.arange(20) >= 10)).all()


@pytest.mark.parametrize(
    "changes",
    [
        {"state_regimes": [0, 9]},
        {"state_transitions": [[0, 0, 1]]},
        {"state_regimes": [0, 1], "state_transitions": [[0, 1, 1], [1, 2, 1]]},
    ],
)
def test_a_chain_with_invalid_indices_is_refused(changes):
    stored = msgspec.to_builtins(fit_plant(MACHINES[0]))
    with pytest.raises(msgspec.ValidationError, match="state_"):
        msgspec.convert(stored | changes, PlantMetadata)
