"""Running megarl's commands as a user does."""

import os
import subprocess
import sys
import time

import psutil

MEGARL = [sys.executable, "-m", "megarl"]


def start(folder, *args, **options):
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([*MEGARL, *args], cwd=folder, env=environment, **pipes)


def run(folder, *args):
    process = start(folder, *args)
    stdout, stderr = process.communicate()
    return process.returncode, stdout, stderr


def descendants(folder):
    """Found by working folder, which they inherit; Ray and SGLang overwrite their environment with a title."""
    return [
        p
        for p in psutil.process_iter(["cwd", "status"])
        if p.info["cwd"] == str(folder) and p.info["status"] != "zombie"
    ]


def assert_nothing_is_left(folder):
    deadline = time.monotonic() + 30
    while descendants(folder) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert [process.cmdline() for process in descendants(folder)] == []
