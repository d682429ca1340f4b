"""Training a plant's model: that each network learns, when it stops, and what it can be trained from."""

import numpy as np
import pytest
import torch

from plants import SMALL_PLANT_SETTINGS, WINDOW, simulate_ar1, simulate_plant_table, write_table
from support import run_cli
from tsdiff_edge import Recording, load_teacher, train
from tsdiff_edge.batches.plant_rows import PlantRows
from tsdiff_edge.evaluation.candidate import cut_series_windows
from tsdiff_edge.evaluation.reference import Reference
from tsdiff_edge.evaluation.series import evaluate_series
from tsdiff_edge.evaluation.series_sample import SeriesSample, generate_series_samples
from tsdiff_edge.training.run import Run
from tsdiff_export import export
from tsdiff_export.distillation import distil_progressively
from tsdiff_export.student import Student
from tsdiff_runtime import Generator, TsdiffError
from tsdiff_runtime.rules import Function, split_channels

SMALL_NETWORKS = {key: value for key, value in SMALL_PLANT_SETTINGS.items() if not key.endswith("updates")}


def simulate_switch(row_count=6000):
    """On or off for 3 to 9 rows. A Gaussian sample of it is mostly in between."""
    rng = np.random.default_rng(0)
    return np.repeat(np.arange(row_count) % 2 * 10.0, rng.integers(3, 10, row_count))[
        :row_count
    ] + rng.normal(0, 0.1, row_count)


def test_the_network_learns_what_a_gaussian_cannot_and_a_student_keeps_it(tmp_path):
    settings = SMALL_NETWORKS | {
        "training.updates": 400,
        "distillation.updates": 300,
        "distillation.pairs": 3000,
    }
    run = Run.load(train([Recording(simulate_switch())], tmp_path / "run", settings=settings))
    teacher, rows = run.build_teacher(), PlantRows.from_recordings(run.data, run.training_mask, run.metadata)
    batch = rows.sample_blocks(np.random.default_rng(0), 500, torch.device("cpu"))
    batch = batch.with_values(torch.randn(batch.values.shape, generator=torch.Generator().manual_seed(0)))

    @torch.no_grad()
    def compute_midrange_fraction(student):
        return (student.generate_scaled(batch).abs() < 0.6).float().mean().item()

    untrained, undistilled = Student(teacher, 2), Student(teacher, 2)
    torch.nn.init.zeros_(untrained.model.denoiser.unet.head.weight)
    (student,) = distil_progressively(run, teacher, (2,), None)
    assert compute_midrange_fraction(untrained) > 0.35
    assert compute_midrange_fraction(student) < 0.15
    assert compute_midrange_fraction(student) < 0.7 * compute_midrange_fraction(undistilled)


def test_gaps_in_the_data_do_not_make_a_recording_change_season_more_often(tmp_path):
    rng = np.random.default_rng(0)
    days = [Recording(level + simulate_ar1(rng, 0.95, 200), unit="a") for level in np.repeat([0, 30], 40)]
    settings = SMALL_NETWORKS | {"training.updates": 1, "stages.recipe": "plant", "stages.slow_states": 2}
    plant = Run.load(train(days, tmp_path / "run", settings=settings)).metadata.plant
    regimes = plant.state_regimes
    changes = sum(
        count for source, target, count in plant.state_transitions if regimes[source] != regimes[target]
    )
    assert changes in (WINDOW, 2 * WINDOW)  # the one real change, counted from every row, and its reverse


def test_the_decoders_held_out_likelihood_rises(plant_run):
    log = Run.load(plant_run).progress.log
    losses = [row.decoder_validation_loss for row in log if row.decoder_validation_loss]
    assert losses[-1] < losses[0] - 0.15
    assert "decoder_validation_loss" in (plant_run / "losses.csv").read_text()


def test_a_small_table_stops_long_before_its_updates_are_used(tmp_path):
    rng = np.random.default_rng(0)
    table = [Recording(np.column_stack([simulate_ar1(rng, 0.9, 40) for _ in range(3)])) for _ in range(10)]
    run = Run.load(
        train(
            table,
            tmp_path / "run",
            settings=SMALL_NETWORKS | {"training.updates": 1000, "stages.recipe": "plant"},
        )
    )
    assert run.progress.finished
    assert run.progress.updates < 700
    assert set(run.progress.early_stops) == {"denoiser", "decoder"}
    with pytest.raises(TsdiffError, match="validation loss no longer fell"):
        train(out=run.path, resume=True, settings={"training.updates": 2000})


def simulate_batch(rng, product):
    """Fill, heat and drain. Product b heats for twice as long."""
    lengths = [8, rng.integers(10, 14) * (1 + (product == "b")), 8]
    phase = np.repeat([1.0, 2.0, 3.0], lengths)
    level = np.concatenate(
        [np.linspace(*ends, n) for ends, n in zip([(0, 9), (9, 9), (9, 0)], lengths, strict=True)]
    )
    return Recording(
        np.column_stack([phase, (level + rng.normal(0, 0.05, len(level))).round(2)]), {"product": product}
    )


def test_whole_batches_have_their_phases_in_order_and_their_products_durations(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    run = train(
        [simulate_batch(rng, "ab"[i % 2]) for i in range(60)], tmp_path / "run", settings=SMALL_PLANT_SETTINGS
    )
    generator = Generator.load(export(run, tmp_path / "a.tsdiff", steps=2))
    for product, (shortest, longest) in {"a": (26, 29), "b": (36, 42)}.items():
        generated = generator.generate(40, batches=True, product=product, seed=0)
        assert shortest <= generated.lengths.min() < generated.lengths.max() <= longest
        phases = [rows[:length, 0] for rows, length in zip(generated.values, generated.lengths, strict=True)]
        in_order = [np.array_equal(phase[np.diff(phase, prepend=0) != 0], [1, 2, 3]) for phase in phases]
        assert np.mean(in_order) >= 0.9
    restarts = np.diff(generator.generate(length=280, product="a", seed=0).values[0, :, 0]) < 0
    assert 9 <= restarts.sum() <= 11

    monkeypatch.setattr("tsdiff_edge.evaluation.series_sample.GENERATED_VALUES", 1)
    trained, batches = Run.load(run), generate_series_samples(generator, 0)[-1]
    reference = Reference(trained.data, trained.training_mask, trained.metadata.window)
    assert evaluate_series([batches], reference, 0, False).verdicts["batches"].level == "pass"
    batches.head.lengths[:] = batches.head.lengths.clip(max=27)
    assert evaluate_series([batches], reference, 0, False).verdicts["batches"].level == "fail"


def simulate_cycle(rng, leaks):
    """A cycle whose flow changes on every row, the same way in every cycle. A leak lowers it a little."""
    flow = np.random.default_rng(1).uniform(20, 100, 96) - 3 * leaks + 0.2 * rng.normal(size=96)
    heat = rng.choice([35, 45, 55]) + 0.1 * simulate_ar1(rng, 0.9, 96)
    return Recording(np.column_stack([heat, flow]).round(2), {"pump": "ab"[leaks]})


def test_cycles_keep_their_trajectory_row_for_row_and_a_rare_faults_small_shift(tmp_path):
    rng = np.random.default_rng(0)
    run = train(
        [simulate_cycle(rng, int(i % 10 == 0)) for i in range(80)],
        tmp_path / "run",
        settings=SMALL_PLANT_SETTINGS,
    )
    generator = load_teacher(run, backend="cpu")
    for leaks, pump in enumerate("ab"):
        flow = generator.generate(20, batches=True, pump=pump, seed=0).values[..., 1]
        assert np.mean(np.abs(flow - simulate_cycle(rng, leaks).values[:, 1]) < 1.5) > 0.95


def test_a_reading_does_not_cross_a_gap_between_levels_that_no_real_step_crosses(tmp_path):
    rng, rows = np.random.default_rng(0), 600
    steps = np.cumsum(rng.uniform(0.2, 0.7, 12)).round(3)  # uneven, so each is a level
    machines = [
        Recording(np.column_stack([level + rng.choice(steps, rows), simulate_ar1(rng, 0.95, rows)]))
        for level in (30, 120)
    ]
    run = train(machines, tmp_path / "run", settings=SMALL_PLANT_SETTINGS | {"training.updates": 20})
    generator = load_teacher(run, backend="cpu")
    flow = generator.generate(200, seed=0).values[..., 0]
    assert max(len(column.levels) for column in generator.metadata.plant.columns) == 24
    assert np.ptp(flow, axis=1).max() < 10
    assert np.ptp(flow) > 90


def simulate_life(rng):
    hi = np.linspace(1, 0, rng.integers(100, 140))
    return Recording(
        np.column_stack([simulate_ar1(rng, 0.9, len(hi)) + 10 * (1 - hi), simulate_ar1(rng, 0.9, len(hi))]),
        {"hi": hi},
    )


def test_wear_follows_hi_in_windows_lives_and_futures_and_after_fine_tuning(tmp_path):
    rng, settings = np.random.default_rng(0), SMALL_NETWORKS | {"training.updates": 100}
    fleet = [simulate_life(rng) for _ in range(20)]
    generator = load_teacher(train(fleet, tmp_path / "old", settings=settings), steps=2)
    levels = generator.generate(40, hi=np.repeat([0.8, 0.2], 20), seed=0).values[:, -1, 0]
    assert (levels[:20].mean(), levels[20:].mean()) == pytest.approx((2, 8), abs=1)
    lives = generator.generate(8, lives=True, seed=0)
    assert 100 <= lives.lengths.min() < lives.lengths.max() < 140
    assert lives.values[np.arange(8), lives.lengths - 1, 0].mean() == pytest.approx(10, abs=1.5)
    hi = generator.generate(8, length=20, continue_from=fleet[0].values[:-30], seed=0).conditions["hi"]
    assert (np.diff(hi) <= 0).all()
    assert hi[:, 0].mean() == pytest.approx(0.25, abs=0.15)
    offset_context = fleet[0].values[:-30] * np.array([1, 0.2]) + np.array([0, 2])
    forecasts = generator.generate(8, length=60, continue_from=offset_context, seed=0)
    assert forecasts.values[:, -20:, 1].mean() == pytest.approx(2, abs=0.65)  # the fleet's level is 0

    shifted = [Recording(life.values + 50, life.conditions) for life in fleet[:3]]
    new = train(shifted, tmp_path / "new", start_from=tmp_path / "old", settings={"training.updates": 30})
    assert load_teacher(new, steps=2).generate(20, hi=0.5, seed=0).values[..., 0].mean() == pytest.approx(
        55, abs=1.5
    )


def test_products_sums_and_curves_are_kept_by_the_exported_decoder(tmp_path):
    rng = np.random.default_rng(0)
    volts, amps = ((level + 5 * simulate_ar1(rng, 0.95)).round(1) for level in (230, 40))
    columns = {
        "volts": volts,
        "amps": amps,
        "watts": (volts * amps).round(),
        "sum": (volts + 2 * amps).round(1),
    }
    columns["curve"] = np.interp(amps, [30, 38, 45], [0, 20, 100]).round(1)
    settings = SMALL_PLANT_SETTINGS | {
        "training.updates": 10,
        "distillation.pairs": 64,
        "distillation.updates": 2,
    }
    run = train(write_table(tmp_path / "a.csv", columns), tmp_path / "run", settings=settings)
    generator = Generator.load(export(run, tmp_path / "a.tsdiff", steps=1))
    rules = [rule for rule in generator.metadata.rules if isinstance(rule, Function)]
    assert all(any(getattr(rule, form) for rule in rules) for form in ("powers", "weights", "knots"))
    generated = split_channels(generator.generate(40, seed=0).values, generator.metadata.schema.channel_names)
    assert max(rule.find_violations(generated).mean() for rule in rules) < 0.01


def test_a_meters_initial_total_follows_the_wear(tmp_path):
    rng, hi = np.random.default_rng(0), np.linspace(1, 0, 200)
    increments = rng.integers(5, 16, (12, len(hi)))
    pumps = [
        Recording(np.column_stack([start + row.cumsum(), simulate_ar1(rng, 0.9, len(hi))]), {"hi": hi})
        for start, row in zip(np.linspace(4000, 6000, len(increments)).round(), increments, strict=True)
    ]
    run = train(pumps, tmp_path / "run", settings=SMALL_PLANT_SETTINGS | {"training.updates": 20})
    generator = load_teacher(run, backend="cpu")
    for request, total in (({"hi": 0.8}, 5400), ({"hi": 0.2}, 6600), ({"lives": True}, 5000)):
        assert generator.generate(60, seed=0, **request).values[:, 0, 0].mean() == pytest.approx(
            total, abs=300
        )


def test_a_model_with_blanks_and_a_large_meter_can_be_fine_tuned(plant_run, tmp_path):
    week = write_table(
        tmp_path / "week.csv", {name: column[:672] for name, column in simulate_plant_table().items()}
    )
    settings = {"training.updates": 10, "training.surrogate_windows": 32}
    run = train(week, tmp_path / "new", start_from=plant_run, settings=settings)
    old, new = (
        Run.load(path).get_tensors("teacher.denoiser")["unet.stem.weight"] for path in (plant_run, run)
    )
    assert old.shape != new.shape
    assert torch.cosine_similarity(old[:, :20].flatten(), new[:, :20].flatten(), 0) > 0.9
    generated = load_teacher(run, steps=1).generate(20, seed=0)
    running, efficiency, energy = (
        generated.values[..., generated.channels.index(n)] for n in ("running", "efficiency", "energy")
    )
    assert np.array_equal(np.isnan(efficiency), running == 0)
    assert (np.diff(energy) > 0).all()


def test_regimes_that_last_are_sampled_row_by_row(tmp_path):
    mode = np.where(simulate_switch(3000) > 5, "high", "low").repeat(3)[:3000]
    values = simulate_ar1(np.random.default_rng(0), 0.9, 3000) + 20 * (mode == "high")
    generator = load_teacher(
        train([Recording(values, {"regime": mode})], tmp_path / "run", settings=SMALL_PLANT_SETTINGS), steps=4
    )
    generated = generator.generate(100, seed=0)
    assert np.mean((generated.values[..., 0] > 10) == (generated.conditions["regime"] == "high")) > 0.95
    assert generator.generate(20, regime="high", seed=0).values.mean() == pytest.approx(20, abs=1.5)


def test_a_meter_that_float32_holds_in_training_keeps_its_steps_far_beyond(tmp_path):
    power = (50 + 9 * simulate_ar1(np.random.default_rng(0), 0.9, 600)).round(1)
    table = [Recording(np.column_stack([power, power.cumsum().round(1)]))]
    run = train(table, tmp_path / "run", settings=SMALL_NETWORKS | {"training.updates": 2})
    later = np.column_stack([power, 10**8 + power.cumsum().round(1)])
    (generated,) = load_teacher(run, steps=1).generate(length=20, continue_from=later, seed=0).values
    assert Run.load(run).data.values.dtype == np.float32
    assert np.diff(generated[:, 1]) == pytest.approx(generated[1:, 0], abs=0.5)


def test_a_jump_between_blocks_fails_the_check_of_the_joins(plant_run, plant_bundle):
    run, generated = Run.load(plant_run), Generator.load(plant_bundle).generate(8, length=400, seed=0)
    generated.values[..., generated.channels.index("temp_max")] += 9 * (np.arange(400) // WINDOW % 2)
    reference = Reference(run.data, run.training_mask, WINDOW)
    findings = evaluate_series([SeriesSample.from_windows(generated)], reference, 0, False)
    assert findings.measures["joins"]["value"] > 0.9
    assert "drift" in findings.measures


def test_a_growing_meter_is_no_drift_and_does_not_identify_a_generated_window(plant_run, plant_bundle):
    run, generated = Run.load(plant_run), Generator.load(plant_bundle).generate(8, length=60, seed=0)
    reference, meter = Reference(run.data, run.training_mask, WINDOW), generated.channels.index("energy")
    real = run.data.values[:, meter]
    generated.values[:, -6:] = generated.values[:, :6]
    generated.values[..., meter] = real.max() + 5000 * np.arange(60)
    sample = SeriesSample.from_windows(generated)
    assert evaluate_series([sample], reference, 0, False).measures["drift"]["value"] == 0
    totals = cut_series_windows(sample, 0).values[..., meter]
    assert (np.diff(totals) == 5000).all()
    assert totals[:, 0].max() < real.max() + 0.05 * np.ptp(real)


def test_stream_takes_a_run_directory(plant_run):
    result = run_cli("stream", "--model", plant_run, "--rows", 2, "--speed", "inf")
    assert result.returncode == 0
    assert result.stdout.count("temp_max") == 2


def test_a_plants_run_has_one_sampler(plant_run):
    with pytest.raises(TsdiffError, match="has only: multistep"):
        load_teacher(plant_run, sampler="ddim")
