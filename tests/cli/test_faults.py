"""Real processes that are killed, frozen and signalled. Each run must end as the unbroken one does."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
import urllib.request
from collections import Counter

import psutil
import pytest

from commands import assert_nothing_is_left, childless, descendants, run, start
from rigs import is_running, outcome, read_jsonl, saved_steps

pytestmark = pytest.mark.slow

STEPS = ["run={steps: 24, save_every: 2, eval_every: 5}"]
TWO_RANKS = ["cluster.devices_per_node=2", "actor.parallel.tp=2"]
SGLANG = ["rollout.engine=sglang", "data.val=null", "run.prometheus=true", "run.max_restarts=0"]
SOON = "cluster.timeout_s=150"  # an engine must be able to start in this time
# The first episode of each fault takes it, and does to its own process what the file's name says.
LOOP = """
import os, pathlib, signal

async def two_turns(chat):
    await chat.generate(max_tokens=3)
    for file in pathlib.Path(__file__).parent.glob("fault-*"):
        try:
            file.unlink()
        except FileNotFoundError:
            continue
        os.kill(os.getpid(), signal.Signals[file.name.removeprefix("fault-")])
    chat.add("user", "1")
    await chat.generate(max_tokens=3)
"""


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
        """To the newest childless process with this name. If none appears, fail with the run's output."""
        deadline = time.monotonic() + 10
        while not (found := childless(self.folder, name)):
            if time.monotonic() > deadline:
                running = [process.cmdline()[:1] for process in descendants(self.folder)]
                self.process.kill()
                pytest.fail(f"no {name} among {running}:\n{self.output}{self.process.stdout.read()}")
            time.sleep(0.05)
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
    first.process.send_signal(signal.SIGSTOP)  # or it might finish while a slow machine starts the next command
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
    first.wait_for(r"Lost engine replica 0: .*SGLang's process \d+ died").wait_for("Replaced").wait_for("^step")
    os.killpg(first.process.pid, signal.SIGINT)  # as a terminal does
    assert "Stopped by SIGINT" in first.end(75) and first.output.count("Lost") == 1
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


def engine_targets(folder):
    groups = json.loads((folder / "a run/prometheus.json").read_text())
    return {int(g["labels"]["replica"]): g["targets"][0] for g in groups if g["labels"]["role"] == "engine"}


def replica_processes(folder, address):
    """The process that serves a replica's metrics, and its scheduler."""
    port = int(address.rpartition(":")[2])
    for process in descendants(folder):
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(
                connection.status == "LISTEN" and connection.laddr.port == port
                for connection in process.net_connections()
            ):
                return process, next(child for child in process.children() if "scheduler" in child.cmdline()[0])
    pytest.fail(f"nothing listens at {address}")


def is_generating(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as reply:
        return not re.search(r"^megarl_engine_requests_running 0", reply.read().decode(), re.MULTILINE)


def interrupt(watched, replica, victim, number):
    """Signal a replica's leader or its scheduler while it has requests. Returns both processes."""
    while replica not in engine_targets(watched.folder):
        assert watched.process.poll() is None, watched.process.stdout.read()
        time.sleep(0.01)
    address = engine_targets(watched.folder)[replica]
    leader, scheduler = replica_processes(watched.folder, address)
    while True:
        if is_generating(address):
            scheduler.suspend()  # so that its requests cannot end before the signal arrives
            time.sleep(0.5)
            if is_generating(address):
                break
            scheduler.resume()
        time.sleep(0.01)
    {"leader": leader, "scheduler": scheduler}[victim].send_signal(number)
    return leader, scheduler


def assert_replaced(watched, replica, processes):
    watched.wait_for(f"Lost engine replica {replica}: ").wait_for(f"Replaced engine replica {replica}")
    assert not any(is_running(process.pid) for process in processes)


def device_pids(folder):
    """Of Ray's workers, those that have no engine's processes below them. The trainer's are among them."""
    return {host.pid for host in childless(folder, "ray::_RayHost")}


def assert_each_step_and_prompt_came_once(watched):
    run = watched.folder / "a run"
    steps = [row["step"] for row in read_jsonl(run / "metrics.jsonl")]
    assert steps == list(range(1, len(steps) + 1))
    assert [int(step) for step in re.findall(r"^step +(\d+)", watched.output, re.MULTILINE)] == steps
    rows = [row for step in steps for row in read_jsonl(run / f"samples/train_{step}.jsonl")]
    assert Counter(row["group"] for row in rows) == dict.fromkeys(range(4 * len(steps)), 8)
    assert [row for row in rows if row["reward"] is None] == []
    assert "Lost a worker" not in watched.output and "Resuming" not in watched.output


@pytest.mark.sglang
@pytest.mark.full
def test_a_colocated_run_that_loses_two_replicas_ends_with_the_unbroken_runs_weights(tmp_path, tiny_run):
    args = [*tiny_run, *SGLANG, "cluster.devices_per_node=2", "actor.offload=true", "run.steps=8"]
    watched = Watched(tmp_path, [*args, SOON]).wait_for("^step ")
    trainer = device_pids(tmp_path)
    assert_replaced(watched, 1, interrupt(watched, 1, "scheduler", signal.SIGKILL))
    assert_replaced(watched, 0, interrupt(watched, 0, "scheduler", signal.SIGSTOP))
    assert len(trainer) == 2 and device_pids(tmp_path) == trainer
    assert watched.end(0).count("Lost") == 2 and "made no progress in generate" in watched.output
    assert_each_step_and_prompt_came_once(watched)

    found, expected = outcome(tmp_path / "a run"), unbroken(tmp_path, args)
    assert (found["model"], found["samples"]) == (expected["model"], expected["samples"])


@pytest.mark.sglang
@pytest.mark.full
def test_an_asynchronous_run_trains_on_while_its_replicas_are_replaced(tmp_path, tiny_run):
    split = ["cluster.devices_per_node=3", "cluster.placement=split", "rollout.devices=2", "run.max_staleness=1"]
    watched = Watched(tmp_path, [*tiny_run, *SGLANG, *split, "run.steps=100000", SOON]).wait_for("^step ")
    devices = device_pids(tmp_path)
    assert_replaced(watched, 1, interrupt(watched, 1, "leader", signal.SIGKILL))
    assert re.search(r"^step ", watched.output.partition("Lost")[2], re.MULTILINE)
    assert_replaced(watched, 0, interrupt(watched, 0, "leader", signal.SIGSTOP))
    watched.wait_for("^step ").wait_for("^step ").wait_for("^step ")
    assert len(devices) == 3 and device_pids(tmp_path) == devices
    watched.process.terminate()
    assert watched.end(75).count("Lost") == 2
    assert_each_step_and_prompt_came_once(watched)
    assert max(row["training/staleness/max"] for row in read_jsonl(tmp_path / "a run/metrics.jsonl")) == 1


@pytest.mark.sglang
@pytest.mark.full
def test_episode_workers_are_replaced_and_their_routers_follow_a_replaced_replica(tmp_path, tiny_run):
    (tmp_path / "loop.py").write_text(LOOP)
    agent = ["agent={loop: 'loop.py:two_turns', max_turns: 2, workers: 2}", "rollout.max_response_tokens=40"]
    watched = Watched(tmp_path, [*tiny_run, *SGLANG, *agent, "cluster.devices_per_node=2", "run.steps=100000"])
    watched.wait_for("^step ")
    (tmp_path / "fault-SIGKILL").touch()
    watched.wait_for(r"Lost episode worker \d").wait_for(r"Replaced episode worker \d")
    assert_replaced(watched, 1, interrupt(watched, 1, "scheduler", signal.SIGKILL))
    interrupt(watched, 1, "scheduler", signal.SIGCONT)  # which returns only once the new replica has requests
    watched.wait_for("^step ").process.terminate()
    assert watched.end(75).count("Lost") == 2
    assert_each_step_and_prompt_came_once(watched)


@pytest.mark.sglang
@pytest.mark.full
def test_on_one_device_the_only_replica_and_a_served_judge_are_replaced(tmp_path, tiny_run, model_folder):
    (tmp_path / "parse.py").write_text("def parse(reply):\n    return len(reply) / 10\n")
    judge = {"model": str(model_folder("qwen3")), "prompt": "{answer}", "max_tokens": 2, "parse": "parse.py:parse"}
    args = [*tiny_run, *SGLANG, f"reward.judge={json.dumps(judge)}", "actor.offload=true", "run.steps=100000"]
    watched = Watched(tmp_path, args).wait_for("^step ")
    schedulers = [process for process in descendants(tmp_path) if "sglang::scheduler" in process.cmdline()[0]]
    for role, scheduler in zip(("judge", "engine"), sorted(schedulers, key=psutil.Process.create_time), strict=True):
        scheduler.kill()
        watched.wait_for(f"Lost {role} replica 0").wait_for(f"Replaced {role} replica 0").wait_for("^step ")
    watched.process.terminate()
    assert watched.end(75).count("Lost") == 2
    assert_each_step_and_prompt_came_once(watched)
