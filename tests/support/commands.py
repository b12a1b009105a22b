"""Running megarl's commands as a user does."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

MEGARL = [sys.executable, "-m", "megarl"]
STARTED = []  # by the present test


def start(folder, *args, **options):
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    STARTED.append(process := subprocess.Popen([*MEGARL, *args], cwd=folder, env=environment, **pipes))
    return process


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


def childless(folder, name):
    """The descendants with `name` in their command and no children, unlike an engine's host or a scorer's guard."""
    found = []
    for process in descendants(folder):
        with contextlib.suppress(psutil.NoSuchProcess):
            if name in " ".join(process.cmdline()) and not process.children():
                found.append(process)
    return found


def assert_nothing_is_left(folder):
    deadline = time.monotonic() + 30
    while descendants(folder) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert [process.cmdline() for process in descendants(folder)] == []


def assert_no_shared_memory_is_left(before):
    """`before` lists /dev/shm. A new file that a live process has open belongs to a test that runs beside this one."""

    def abandoned():
        new = {}
        for name in set(os.listdir("/dev/shm")) - before:
            with contextlib.suppress(FileNotFoundError):
                new[os.stat(f"/dev/shm/{name}").st_ino] = name
        return sorted(new[inode] for inode in new.keys() - _shared_memory_in_use()) if new else []

    deadline = time.monotonic() + 30
    while (left := abandoned()) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert left == []


def _shared_memory_in_use():
    """By inode, since a semaphore is mapped under a name that it no longer has."""
    inodes = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            inodes |= {
                int(line.split()[4]) for line in (process / "maps").read_text().splitlines() if "/dev/shm/" in line
            }
            inodes |= {file.stat().st_ino for file in (process / "fd").iterdir() if "/dev/shm/" in os.readlink(file)}
    return inodes
