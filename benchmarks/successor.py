"""Does `train --from` on a running battery keep the fleet's lifetimes and wear, and that cell's forecasts?"""

import numpy as np
import pandas as pd

from harness import (
    MINIMAL_TRAINING,
    BenchmarkCase,
    CachedModel,
    Result,
    format_markdown_table,
    get_data_directory,
    run_benchmarks,
)
from tsdiff_runtime import Generator

CELLS = ("CS2_35", "CS2_37")  # that are running, each in turn
OBSERVED_CYCLES, FORECAST_CYCLES = 400, 1200
LIFE_COUNT, FORECAST_COUNT, FINAL_CYCLES = 100, 100, 5
QUANTILES = (0.05, 0.5, 0.95)
# Lifetimes and wear are fitted without the network, which is therefore small and barely trained.
SETTINGS = MINIMAL_TRAINING | {"data.run_column": "cell", "network.widths": (8, 8), "network.embedding": 8}


def measure_successor(cell: str) -> Result:
    """Train on the other cells, then from that bundle on the first cycles of `cell`, and score both."""
    directory = get_data_directory("conditions") / "battery"
    table = pd.concat(pd.read_csv(directory / f"lives_{part}.csv") for part in ("train", "test"))
    fleet, life = table[table.cell != cell], table[table.cell == cell]
    parent = CachedModel(f"cells-but-{cell}", fleet, settings=SETTINGS | {"data.run_to_failure": True})
    successor = CachedModel(f"cell-{cell}", life[:OBSERVED_CYCLES], start_from=parent.get_bundle(1).path)
    capacities = fleet.groupby("cell").capacity
    return {
        "cell": cell,
        "lifetime": len(life),
        "fleet_lifetimes": capacities.size().agg(["min", "max"]).tolist(),
        "fleet_capacities": capacities.agg(lambda x: x[-FINAL_CYCLES:].mean()).agg(["min", "max"]).tolist(),
        "models": {
            "old": _score_model(parent.load_generator(1), life),
            "successor": _score_model(successor.load_generator(1), life),
        },
    }


def _score_model(generator: Generator, life: pd.DataFrame) -> Result:
    lives = generator.generate(LIFE_COUNT, lives=True, seed=0)
    index = lives.channels.index("capacity")
    assert lives.lengths is not None
    final_capacities = [
        values[length - FINAL_CYCLES : length, index].mean()
        for values, length in zip(lives.values, lives.lengths, strict=True)
    ]
    forecasts = generator.generate(
        FORECAST_COUNT, continue_from=life[:OBSERVED_CYCLES], length=FORECAST_CYCLES, seed=0
    )
    real = life.capacity.to_numpy()[OBSERVED_CYCLES:]
    capacities = forecasts.values[:, : len(real), index]
    low, high = np.quantile(capacities, QUANTILES[::2], axis=0)
    spread = np.abs(capacities[:, None] - capacities[None]).mean()
    failure_cycles = OBSERVED_CYCLES + 1 + np.count_nonzero(forecasts.conditions["hi"] > 0, axis=1)
    return {
        "lifetimes": np.quantile(lives.lengths, QUANTILES).tolist(),
        "capacities": np.quantile(final_capacities, QUANTILES).tolist(),
        "failure_cycles": np.quantile(failure_cycles, QUANTILES).tolist(),
        "coverage": np.mean((low <= real) & (real <= high)),
        "crps": np.abs(capacities - real).mean() - spread / 2,
    }


def _render_scores(results: list[Result]) -> str:
    def format_interval(quantiles: list[float], decimals: int) -> str:
        low, median, high = (f"{value:.{decimals}f}" for value in quantiles)
        return f"{median} ({low} to {high})"

    rows = []
    for result in results:
        fleet_ranges = [
            "{:.0f} to {:.0f}".format(*result["fleet_lifetimes"]),
            "{:.2f} to {:.2f}".format(*result["fleet_capacities"]),
        ]
        rows.append([result["cell"], "real", *fleet_ranges, str(result["lifetime"]), "", ""])
        rows += [
            [
                "",
                name,
                format_interval(scores["lifetimes"], 0),
                format_interval(scores["capacities"], 2),
                format_interval(scores["failure_cycles"], 0),
                f"{scores['coverage']:.0%}",
                scores["crps"],
            ]
            for name, scores in result["models"].items()
        ]
    header = [
        "running cell",
        "source",
        "lifetime",
        "final capacity, Ah",
        "its failure",
        "coverage",
        "CRPS, Ah",
    ]
    return format_markdown_table(header, rows)


if __name__ == "__main__":
    run_benchmarks(
        __doc__, {"battery": ([BenchmarkCase(measure_successor, (cell,)) for cell in CELLS], _render_scores)}
    )
