"""Real commands that meet an ending after step 3. Each must end with the unbroken run's weights, and repeat no step."""

import fcntl
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
import threading
import time

import pytest

from commands import MEGARL, assert_no_shared_memory_is_left, assert_nothing_is_left, descendants, run, start
from rigs import digest, saved_steps

pytestmark = pytest.mark.slow

# Once the file `armed` exists and step 3 is logged, the scorer waits. It then runs the text of `go`, while that exists.
USER_CODE = """
import os, resource, subprocess, sys, time
from pathlib import Path

LEAK = []

def reward(solution_str, **_):
    armed, go, metrics = Path("armed"), Path("go"), Path("a run/metrics.jsonl")
    if armed.exists() and metrics.exists() and len(metrics.read_text().splitlines()) >= 3:
        armed.rename("reached")
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        while not go.exists():
            time.sleep(0.01)
    exec(go.read_text() if go.exists() else "")
    return sum(map(ord, solution_str)) % 7

def advantage(group, config):
    if Path("leave").exists():
        sys.exit(0)
    return [attempt.total - 3 for attempt in group]
"""
LEAKING = """
if not LEAK:
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (500 << 20), resource.RLIM_INFINITY))
LEAK.append(bytes(10 << 20))
"""
_UNBROKEN = []  # which is the same for every test


class Job:
    def __init__(self, folder, tiny_run):
        self.folder, self.run = folder, folder / "a run"
        self.args = [*tiny_run, "run.steps=6", "data.val=null", "reward={function: 'user.py:reward', workers: 1}"]
        self.args += ["algorithm.advantage=user.py:advantage", "reward.timeout_s=300"]
        (folder / "user.py").write_text(USER_CODE)
        if not _UNBROKEN:
            assert run(folder, *self.args, "run.dir=unbroken")[0] == 0
            _UNBROKEN.append(digest((folder / "unbroken/hf/model.safetensors").read_bytes()))
        (folder / "armed").touch()

    def started(self, *keys, **options):
        return self.at_the_gate(start(self.folder, *self.args, *keys, stderr=subprocess.STDOUT, **options))

    def at_the_gate(self, process):
        while not (self.folder / "reached").exists():
            assert process.poll() is None, process.stdout and process.stdout.read()
            time.sleep(0.05)
        return process

    def go(self, code=""):
        (self.folder / "next").write_text(code)
        (self.folder / "next").rename(self.folder / "go")

    def ended(self, process, status):
        output = process.communicate()[0] or ""
        assert process.returncode == status, output
        assert_nothing_is_left(self.folder)
        return output

    def assert_goes_on_after(self, step):
        assert saved_steps(self.run)[-1] == step
        self.go()
        status, stdout, stderr = run(self.folder, *self.args)
        assert status == 0 and f"Resuming after step {step}," in stdout, stdout + stderr
        self.assert_unbroken()

    def assert_unbroken(self):
        assert [digest((self.run / "hf/model.safetensors").read_bytes())] == _UNBROKEN
        assert (self.run / "report.html").exists()


@pytest.fixture
def job(tmp_path, tiny_run):
    return Job(tmp_path, tiny_run)


def test_a_terminal_that_closes(job):
    ours, theirs = pty.openpty()

    def read():
        while not (job.folder / "reached").exists():
            os.read(ours, 1 << 16)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    controlled = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    process = subprocess.Popen(
        [*MEGARL, *job.args], cwd=job.folder, env=os.environ | {"TERM": "xterm"}, **streams, **controlled
    )
    (reader := threading.Thread(target=read, daemon=True)).start()
    job.at_the_gate(process)
    os.write(theirs, b"\n")  # ends the reader's wait
    reader.join()
    os.close(ours)
    os.close(theirs)
    time.sleep(0.05)
    process.send_signal(signal.SIGHUP)  # as the shell does too
    time.sleep(0.05)
    process.terminate()  # as the session's manager does then
    job.ended(process, 75)
    assert (job.run / "report.html").exists()
    job.assert_goes_on_after(3)


@pytest.mark.full
def test_sighup_to_every_process_on_ray(job):
    process = job.started("cluster.devices_per_node=2", "actor.parallel.tp=2")
    for member in descendants(job.folder):
        member.send_signal(signal.SIGHUP)
    assert "Stopped by SIGHUP. The same command resumes after step 3" in job.ended(process, 75)


@pytest.mark.full
def test_sighup_under_nohup(job):
    process = job.started(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    process.send_signal(signal.SIGHUP)
    job.go()
    job.ended(process, 0)
    job.assert_unbroken()


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_signal_to_a_script_that_calls_train(job, number):
    script = f"import megarl; megarl.train(*{job.args[1:]})"
    process = job.at_the_gate(subprocess.Popen([sys.executable, "-c", script], cwd=job.folder))
    process.send_signal(number)
    job.ended(process, -number)
    job.assert_goes_on_after(3)


@pytest.mark.full
def test_a_pipe_that_closes(job):
    process = job.started()
    process.stdout.close()
    job.go("print('the scorer prints too', flush=True)")
    assert process.wait() == 0
    job.assert_unbroken()


@pytest.mark.full
def test_log_folders_that_are_deleted(job):
    process = job.started()
    for name in ("tensorboard", "samples"):
        shutil.rmtree(job.run / name)
    job.go()
    output = job.ended(process, 0)
    assert "Warning" in output and "Traceback" not in output
    job.assert_unbroken()


@pytest.mark.full
def test_a_scorer_whose_service_comes_back(job):
    process = job.started()
    job.go("raise ConnectionError('refused')")
    next(line for line in process.stdout if "seems down" in line)
    job.go()
    assert "Scoring failed" not in job.ended(process, 0)
    job.assert_unbroken()


@pytest.mark.full
@pytest.mark.parametrize("error", ["ConnectionError", "KeyError"])
def test_a_scorer_that_goes_on_failing(job, error):
    process = job.started("reward.outage_wait_s=2")
    job.go(f"raise {error}('refused')")
    assert f"{error}: " in job.ended(process, 1)
    job.assert_goes_on_after(3)


@pytest.mark.full
def test_a_scorer_that_leaks_memory_and_whose_file_is_edited(job):
    process = job.started()
    (job.folder / "user.py").write_text(USER_CODE.replace("% 7", "% 5"))
    job.go(LEAKING + "open('pids', 'a').write(f'{os.getpid()} ')")
    assert "Scoring failed" not in job.ended(process, 0)
    assert len(set((job.folder / "pids").read_text().split())) > 1
    job.assert_unbroken()


@pytest.mark.full
def test_new_ranks_get_the_code_that_the_run_began_with(job):
    (loss := job.folder / "loss.py").write_text(
        "def loss(tokens, _):\n    return -tokens.advantages * tokens.log_probs\n"
    )
    process = job.started("cluster.devices_per_node=2", "algorithm.loss=loss.py:loss", "run.save_every=1")
    loss.write_text("half typed (")
    next(member for member in descendants(job.folder) if "ray::_RayHost" in member.cmdline()[0]).kill()
    job.go()
    assert "Restart 1 of 3" in job.ended(process, 0)


@pytest.mark.full
def test_a_users_function_that_exits_in_the_driver(job):
    process = job.started()
    (job.folder / "leave").touch()
    job.go()
    output = job.ended(process, 1)
    assert "SystemExit: 0" in output and "user.py" in output
    (job.folder / "leave").unlink()
    job.assert_goes_on_after(3)


@pytest.mark.full
def test_an_export_that_was_cut_short(job):
    job.go()
    job.ended(job.started(), 0)
    os.truncate(job.run / "hf/model.safetensors", 1000)
    job.assert_goes_on_after(6)


@pytest.mark.full
@pytest.mark.parametrize(
    "keys",
    [
        pytest.param([], id="alone"),
        pytest.param(["rollout.engine=sglang"], id="sglang", marks=pytest.mark.sglang),
        pytest.param(["rollout.engine=sglang", "cluster.devices_per_node=2"], id="ray", marks=pytest.mark.sglang),
    ],
)
def test_a_driver_that_is_killed_outright(job, keys, own_temporary_folder):
    job.args += keys
    before = set(os.listdir("/dev/shm"))
    process = job.started("run.save_every=3", "run.save_in_background=false")
    next(line for line in process.stdout if line.startswith("Saved"))
    process.kill()
    job.ended(process, -signal.SIGKILL)
    job.go()
    status, stdout, stderr = run(job.folder, *job.args)
    assert status == 0 and "Resuming after step 3," in stdout, stdout + stderr
    assert not [name for name in os.listdir(own_temporary_folder) if not name.startswith("torchinductor_")]
    assert_no_shared_memory_is_left(before)
    if not keys:
        job.assert_unbroken()
