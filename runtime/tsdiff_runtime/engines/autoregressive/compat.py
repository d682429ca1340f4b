"""Draw a real recording's life for a model without a degradation model, as in formats 1 and 2."""

import numpy as np

from tsdiff_runtime.engines.autoregressive.initialization import ChainInitializer
from tsdiff_runtime.schedules import InferredLife


def draw_prior_lives(initializer: ChainInitializer, last_hi: np.ndarray) -> list[InferredLife]:
    """Return lives with lifetimes from the fleet's prior, which are at the (result,) `last_hi`."""
    draws = zip(last_hi, initializer.sample_lives(), initializer.sample_plateau_fractions(), strict=True)
    lives = []
    for hi, lifetime, fraction in draws:
        plateau_rows = (hi >= 1) * fraction * max(lifetime.row_count - 1 - lifetime.decline_rows, 0)
        lives.append(InferredLife(lifetime, hi * lifetime.decline_rows + plateau_rows))
    return lives
