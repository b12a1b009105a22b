"""Real processes that are killed, frozen and signalled. Each run must end as the unbroken one does."""

import os
import re
import signal
import subprocess
import time

import pytest

from commands import assert_nothing_is_left, descendants, run, start
from rigs import outcome, read_jsonl, saved_steps

pytestmark = pytest.mark.slow

STEPS = ["run={steps: 24, save_every: 2, eval_every: 5}"]
TWO_RANKS = ["cluster.devices_per_node=2", "actor.parallel.tp=2"]


class Watched:
    """A command in a process group of its own, as a shell would start it."""

    def __init__(self, folder, args):
        self.folder, self.output = folder, ""
        self.process = start(folder, *args, stderr=subprocess.STDOUT, start_new_session=True)

    def wait_for(self, pattern):
        for line in self.process.stdout:
            self.output += line
            if re.search(pattern, line):
                return self
        pytest.fail(f"the run ended without saying {pattern}:\n{self.output}")

    def signal(self, name, number):
        """To the newest process of the run that has this in its name and no children, unlike an engine's host."""
        found = [p for p in descendants(self.folder) if name in " ".join(p.cmdline()[:1]) and not p.children()]
        max(found, key=lambda process: process.create_time()).send_signal(number)

    def end(self, status):
        self.output += self.process.stdout.read()
        assert self.process.wait() == status, self.output
        assert_nothing_is_left(self.folder)
        return self.output


def unbroken(folder, args):
    status, _, stderr = run(folder, *args, "run.dir=unbroken")
    assert status == 0, stderr
    return outcome(folder / "unbroken")


def test_a_run_on_ray_outlives_a_killed_rank_and_saves_on_sigterm(tmp_path, tiny_run):
    watched = Watched(tmp_path, [*tiny_run, *STEPS, *TWO_RANKS, "run.steps=1000", "data.val=null"]).wait_for("Saved")
    watched.signal("ray::_RayHost", signal.SIGKILL)
    watched.wait_for(r"Lost a worker: the process of device \d died").wait_for("Resuming after step").wait_for("^step")
    for member in descendants(tmp_path):
        member.terminate()
    assert watched.end(75).count("Lost a worker") == 1
    steps = [row["step"] for row in read_jsonl(tmp_path / "a run/metrics.jsonl")]
    assert steps == list(range(1, saved_steps(tmp_path / "a run")[-1] + 1))


@pytest.mark.full
def test_ppo_on_ray_outlives_a_killed_rank_a_frozen_rank_a_killed_driver_and_sigterm(tmp_path, tiny_run):
    args = [*tiny_run, *STEPS, *TWO_RANKS, "algorithm.name=ppo", "actor.offload=true"]
    expected = unbroken(tmp_path, args)

    first = Watched(tmp_path, [*args, "cluster.timeout_s=45"]).wait_for("Saved")
    first.signal("ray::_RayHost", signal.SIGKILL)
    first.wait_for(r"Lost a worker: the process of device \d died").wait_for("Restart 1 of 3").wait_for(
        "Resuming after step"
    )
    first.wait_for("Saved").signal("ray::_RayHost", signal.SIGSTOP)
    first.wait_for(r"Lost a worker: the process of device \d has stalled\. ").wait_for("Restart 2 of 3").wait_for(
        "Resuming"
    )
    status, _, stderr = run(tmp_path, *args)
    assert (status, "another run is using" in stderr) == (2, True)

    first.process.kill()
    first.end(-signal.SIGKILL)

    second = Watched(tmp_path, [*args, "run.steps=1000"]).wait_for("Resuming").wait_for("^step")
    for member in descendants(tmp_path):  # as Slurm and systemd do, to every process of the job
        member.terminate()
    assert "Lost" not in second.end(75)
    assert saved_steps(tmp_path / "a run")[-1] == read_jsonl(tmp_path / "a run/metrics.jsonl")[-1]["step"] < 24

    Watched(tmp_path, args).end(0)
    assert outcome(tmp_path / "a run") == expected


@pytest.mark.sglang
@pytest.mark.full
@pytest.mark.parametrize("layout", [[], [*TWO_RANKS, "rollout.tp=2"]], ids=["one-device", "ray"])
def test_grpo_outlives_a_killed_sglang_process_and_ctrl_c(tmp_path, tiny_run, layout):
    args = [*tiny_run, "run={steps: 12, save_every: 2}", "data.val=null", "rollout.engine=sglang", *layout]
    expected = unbroken(tmp_path, args)

    first = Watched(tmp_path, [*args, "run.save_every=4"]).wait_for("Saved")
    first.signal("sglang::scheduler", signal.SIGKILL)
    first.wait_for(r"Lost a worker: .*engine replica 0 .*SGLang's process \d+ died").wait_for("Resuming").wait_for(
        "^step"
    )
    os.killpg(first.process.pid, signal.SIGINT)  # as a terminal does
    assert "Stopped by SIGINT" in first.end(75) and first.output.count("Lost a worker") == 1
    assert saved_steps(tmp_path / "a run")[-1] == read_jsonl(tmp_path / "a run/metrics.jsonl")[-1]["step"] < 12

    Watched(tmp_path, args).end(0)
    found = outcome(tmp_path / "a run")
    for name in ("model", "samples", "critic and optimizers"):  # SGLang's log-probs round with its batching
        assert found[name] == expected[name]


@pytest.mark.full
def test_a_users_error_is_not_retried_and_restarts_run_out(tmp_path, tiny_run):
    (tmp_path / "loss.py").write_text("def broken(*_):\n    raise KeyError('my bug')\n")
    output = Watched(tmp_path, [*tiny_run, *TWO_RANKS, "algorithm.loss=loss.py:broken"]).end(1)
    assert "my bug" in output and "Restart" not in output

    (tmp_path / "loss.py").write_text("import os\ndef broken(*_):\n    os._exit(9)\n")
    output = Watched(tmp_path, [*tiny_run, *TWO_RANKS, "algorithm.loss=loss.py:broken", "run.max_restarts=1"]).end(1)
    assert output.count("Restart ") == 1 and "run.max_restarts=1 is used up" in output
    assert [row["step"] for row in read_jsonl(tmp_path / "a run/metrics.jsonl")] == [0]


def test_a_second_signal_does_not_wait_for_the_step(tmp_path, tiny_run):
    (tmp_path / "loss.py").write_text(
        "import time\ndef slow(*_):\n    print('in the loss', flush=True)\n    time.sleep(800)\n"
    )
    watched = Watched(tmp_path, [*tiny_run, "algorithm.loss=loss.py:slow"]).wait_for("in the loss")
    watched.process.send_signal(signal.SIGUSR1)
    watched.wait_for("SIGUSR1: saving and stopping")
    time.sleep(0.1)
    watched.process.send_signal(signal.SIGTERM)
    assert "second signal" in watched.end(1)
