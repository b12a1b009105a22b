"""A command whose output can no longer be written goes on, and exits with its true status."""

import os
import pty
import subprocess
import sys

import pytest

import commands
from rigs import saved_steps

# It shows the steps of a run, once a line on its standard input says that its reader has gone.
RUN = """
import os, sys
from megarl.cli.terminal import exit_statuses
from megarl.cli.view import open_view
from megarl.errors import Stopped

with exit_statuses(), open_view() as view:
    view.notice("begun")
    sys.stdin.readline()
    for step in range(300):
        view.step(step, 300, {"train/loss": 1.0})
        print("from a user's code", file=sys.stderr)
    print("left in the buffer")
    if sys.argv[1] == "75":
        raise Stopped("Stopped")
"""


@pytest.mark.parametrize("status", [0, 75])
@pytest.mark.parametrize("kind", ["pipe", "terminal", "full disk"])
def test_a_run_outlives_its_output(kind, status):
    full = kind == "full disk"
    reader, writer = (
        (None, os.open("/dev/full", os.O_WRONLY)) if full else os.pipe() if kind == "pipe" else pty.openpty()
    )
    command, environment = [sys.executable, "-c", RUN, str(status)], os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=writer, stderr=writer, env=environment)
    os.close(writer)
    if not full:
        assert os.read(reader, 1)
        os.close(reader)
    process.communicate(b"\n", timeout=120)
    assert process.returncode == status


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_result_that_cannot_be_written_is_still_an_error(tmp_path, monkeypatch, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    with open("/dev/full", "w") as full:
        process = commands.start(tmp_path, "plan", "qwen2_5_7b", stdout=full)
        assert process.communicate()[1] == "error: [Errno 28] No space left on device\n" and process.returncode == 1


@pytest.mark.full
def test_training_into_head_finishes(tmp_path, tiny_run):
    process = commands.start(tmp_path, *tiny_run, stderr=subprocess.STDOUT)
    assert process.stdout.readline()
    process.stdout.close()
    assert process.wait() == 0 and saved_steps(tmp_path / "a run") == [3] and (tmp_path / "a run/report.html").exists()
