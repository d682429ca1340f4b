"""How the chance of a repeat depends on the rows since a column last changed, as with a sampled analyser."""

import numpy as np
from scipy.special import betaln, logit

from tsdiff_runtime.engines.autoregressive.kernel.layout import HOLD_ROWS

CONCENTRATIONS = 4.0 ** np.arange(-1, 12)  # the candidates for a beta prior's weight, in rows
MIN_RATE = 1e-4
# The network sees the last two steps. The table is used if it removes this fraction of the log loss that
# those leave. Elsewhere other columns explain the repeats, as for a pump that is off, and it would mislead.
MIN_EXPLAINED_FRACTION = 0.5
VISIBLE_HOLDS = (0, 1, 2)


def fit_hold_logits(values: np.ndarray, follows: np.ndarray) -> np.ndarray:
    """Return (2, `HOLD_ROWS`) log-odds of a repeat by the repeats before it, minus the pooled log-odds.

    The first row is for a hold that began before the first reading, and the second for one that was seen to
    begin. All are 0 unless the holds are regular. `follows` masks the `values` that follow the previous one.
    """
    rows = np.arange(len(values))
    is_change = follows & (values != np.roll(values, 1))
    starts = np.roll(np.maximum.accumulate(np.where(is_change | ~follows, rows, 0)), 1)
    is_counted = follows & is_change[starts]
    repeats = (rows - 1 - starts)[is_counted].clip(max=HOLD_ROWS - 1)
    trials, changes = (np.bincount(repeats, weights, HOLD_ROWS) for weights in (None, is_change[is_counted]))
    pooled = float(np.clip(changes.sum() / max(trials.sum(), 1), MIN_RATE, 1 - MIN_RATE))
    rates, loss = _shrink_rates(changes, trials, pooled)
    visible_changes, visible_trials = (np.add.reduceat(x, VISIBLE_HOLDS) for x in (changes, trials))
    _, visible_loss = _shrink_rates(visible_changes, visible_trials, pooled)
    if loss >= (1 - MIN_EXPLAINED_FRACTION) * visible_loss:
        return np.zeros((2, HOLD_ROWS))
    # The age of a hold that is under way is distributed as the survival function.
    survival = np.cumprod(np.append(1, 1 - rates[:-1])) + 1e-300
    survival[-1] /= rates[-1]
    censored_rates = (survival * rates)[::-1].cumsum()[::-1] / survival[::-1].cumsum()[::-1]
    return logit(pooled) - logit(np.array([censored_rates, rates]))


def _shrink_rates(changes: np.ndarray, trials: np.ndarray, pooled: float) -> tuple[np.ndarray, float]:
    """Return empirical-Bayes rates around `pooled`, and the negative log of their marginal likelihood."""
    prior_changes, prior_repeats = (CONCENTRATIONS[:, None] * rate for rate in (pooled, 1 - pooled))
    posterior = betaln(prior_changes + changes, prior_repeats + trials - changes)
    losses = (betaln(prior_changes, prior_repeats) - posterior).sum(axis=1)
    concentration = CONCENTRATIONS[losses.argmin()]
    rates = (changes + concentration * pooled) / (trials + concentration)
    return rates.clip(MIN_RATE, 1 - MIN_RATE), float(losses.min())
