"""The report directory and the command."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest

from support import assert_refused, run_cli
from tsdiff_edge import Recording, Recordings, evaluate
from tsdiff_edge.data.simulators.pumps import simulate_fleet
from tsdiff_edge.evaluation import report
from tsdiff_runtime import Generator, TsdiffError

FLEET = simulate_fleet(12)
FEW_WINDOWS = FLEET.cut(np.arange(3), 16)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_loads_nothing_and_keeps_odd_names_as_text(without_networks, tmp_path):
    def draw_rows(fault, *shape):
        values = np.random.default_rng(len(shape)).normal(fault, size=(*shape, 3))
        return values * [1, 1, 0]  # the last channel is constant

    names = ["<script>", r"$\broken$", "constant"]
    real = Recordings.join([Recording(draw_rows(k, 400), {"fault": f"<b{k}>"}) for k in (0, 4)], names)
    windows = np.concatenate([draw_rows(0, 20, 8), draw_rows(4, 20, 8)])
    generated = {"windows": windows, "fault": np.repeat(["<b0>", "<b4>"], 20)}
    metrics = evaluate(generated, real, out=tmp_path / "report")

    page = ParsedPage(tmp_path / "report/report.html")
    assert "script" not in page.tags
    assert "<script>" in page.text
    assert "too little data" in page.text
    assert len(page.addresses) == 10
    assert all(address.startswith("data:image/png") for address in page.addresses)
    assert json.loads((tmp_path / "report/metrics.json").read_text()) == metrics
    assert metrics["measures"]["readback:fault"]["generated"]["value"] == 1
    assert (tmp_path / "report/windows.png").read_bytes().startswith(b"\x89PNG")


def test_force_replaces_the_report_and_nothing_else(tmp_path):
    (tmp_path / "report.html").write_text("old")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(TsdiffError, match="--force"):
        evaluate(FEW_WINDOWS, FLEET, out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "old"
    evaluate(FEW_WINDOWS, FLEET, out=tmp_path, force=True)
    assert "Fidelity" in ParsedPage(tmp_path / "report.html").text
    assert {path.name for path in tmp_path.iterdir()} == {*report.REPORT_FILES, "notes.txt"}


def test_a_failed_write_leaves_no_directory(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", raise_disk_full)
    with pytest.raises(TsdiffError, match="No space"):
        evaluate(FEW_WINDOWS, FLEET, out=tmp_path / "report")
    assert not list(tmp_path.iterdir())


def test_full_gives_intervals():
    metrics = evaluate(FLEET.cut(np.arange(0, 150, 10), 16), FLEET, full=True)
    low, high = metrics["measures"]["dtw"]["generated"]["interval"]
    assert low < metrics["measures"]["dtw"]["generated"]["value"] < high
    assert (metrics["settings"]["repeats"], metrics["settings"]["epochs"]) == (5, 40)


def test_the_command_evaluates_a_generated_file(bundle, tmp_path):
    with Generator.load(bundle) as generator:
        generator.write(tmp_path / "half.h5", 16, hi=0.5, seed=0)
    (tmp_path / "model.tsdiff").symlink_to(bundle)
    result = run_cli("evaluate", "half.h5", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == json.loads((tmp_path / "report/metrics.json").read_text())
    assert json.loads(result.stdout)["verdict"]["copying"] == "pass"
    assert "usefulness" in result.stderr
    assert_refused(run_cli("evaluate", "half.h5", cwd=tmp_path), "--force")


def test_strict_turns_a_fail_into_an_exit_status(tmp_path):
    np.save(tmp_path / "replay.npy", FEW_WINDOWS)
    result = run_cli("evaluate", "replay.npy", "--real", "simulator", "--strict", cwd=tmp_path)
    assert result.returncode == 3, result.stderr
    assert json.loads((tmp_path / "report/metrics.json").read_text())["verdict"]["copying"] == "fail"
