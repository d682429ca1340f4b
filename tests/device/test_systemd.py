"""The commands of the example systemd units, run with temporary paths."""

import configparser
import json
import os
import shlex
import subprocess
from datetime import date
from pathlib import Path

import pytest

from plants import WINDOW, simulate_plant_table, write_table
from support import assert_refused, build_command
from tsdiff_runtime import read_windows

resource = pytest.importorskip("resource", reason="needs POSIX")

UNIT_PATH = Path(__file__).parents[2] / "examples" / "systemd" / "tsdiff-generate.service"


def read_service_section(path):
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read_string(path.read_text().replace("\\\n", " "))
    return unit["Service"]


@pytest.fixture
def service_runner(bundle, tmp_path):
    """Return a function that runs the service at 07:00 under a file size limit, and its state directory."""
    unit = read_service_section(UNIT_PATH)
    assert unit["LimitFSIZE"]
    state_directory = tmp_path / "tsdiff-edge"
    state_directory.mkdir()
    (tmp_path / "date").write_text('#!/bin/sh\n[ "$2" = +%H ] && echo 07\n')
    (tmp_path / "date").chmod(0o755)
    environment = {**os.environ, "STATE_DIRECTORY": str(state_directory), "PATH": str(tmp_path)}
    replacements = {
        "/opt/tsdiff-edge/bin/tsdiff-edge": " ".join(f'"{argument}"' for argument in build_command()),
        "/opt/tsdiff-edge/model.tsdiff": f'"{bundle}"',
        "--backend tensorrt -n 10000": "--backend cpu -n 1000",
        **{"%S": str(tmp_path), "%C": str(tmp_path), "%%": "%", "$$": "$"},
    }

    def run_service(max_file_bytes):
        for key in ("ExecStartPre", "ExecStart"):
            line = unit[key]
            for old, new in replacements.items():
                line = line.replace(old, new)
            result = subprocess.run(
                shlex.split(line),
                env=environment,
                capture_output=True,
                text=True,
                preexec_fn=lambda: resource.setrlimit(
                    resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)
                ),
            )
        return result

    return run_service, state_directory


def test_a_run_replaces_its_hours_file_and_removes_stale_partial_files(service_runner):
    run_service, state_directory = service_runner
    (state_directory / "hour-07.h5").write_text("yesterday's")
    (state_directory / ".hour-06.h5.1234.partial").touch()
    assert run_service(10**8).returncode == 0
    assert [path.name for path in state_directory.iterdir()] == ["hour-07.h5"]
    assert len(read_windows(state_directory / "hour-07.h5")) == 1000


def test_a_file_over_the_limit_fails_and_leaves_nothing(service_runner):
    run_service, state_directory = service_runner
    result = run_service(2 * 10**5)
    assert_refused(result, "too large")
    assert not list(state_directory.iterdir())


def test_the_stream_starts_and_exits_with_the_units_success_status(bundle):
    unit = read_service_section(UNIT_PATH.with_name("tsdiff-stream.service"))
    substitutions = {"/opt/tsdiff-edge/model.tsdiff": bundle, "${TSDIFF_EDGE_TO}": "-"}
    arguments = [substitutions.get(argument, argument) for argument in shlex.split(unit["ExecStart"])[1:]]
    with subprocess.Popen(build_command(*arguments), stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        process.terminate()
    assert '"synthetic":true' in line
    assert process.returncode == int(unit["SuccessExitStatus"])


def test_the_assessment_reads_the_last_finished_days_and_fails_on_a_drift(plant_bundle, tmp_path):
    unit = read_service_section(UNIT_PATH.with_name("tsdiff-assess.service"))
    columns, state_directory = simulate_plant_table(), tmp_path / "state"
    state_directory.mkdir()
    columns["temp_max"][2 * 96 :] += 2
    for day in range(3):
        rows = slice(96 * day, 96 * (day + 1))
        write_table(
            tmp_path / f"2025-03-0{3 + day}.csv", {name: cells[rows] for name, cells in columns.items()}
        )
    (tmp_path / f"{date.today()}.csv").write_text("ti")
    line = unit["ExecStart"].replace("%%", "%").replace("$$", "$")
    line = line.replace("/opt/tsdiff-edge/model.tsdiff", f'"{plant_bundle}"')
    line = line.replace("/opt/tsdiff-edge/bin/tsdiff-edge", " ".join(f'"{part}"' for part in build_command()))
    environment = {**os.environ, "STATE_DIRECTORY": str(state_directory), "FILE_COUNT": "2"}
    assert subprocess.run(shlex.split(line), cwd=tmp_path, env=environment).returncode == 3
    (machine,) = json.loads(next(state_directory.glob("*.json")).read_text())["machines"]
    assert machine["windows"] == 2 * 96 // WINDOW
    assert machine["episodes"][-1]["start"] == "2025-03-05T00:00:00"
