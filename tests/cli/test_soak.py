"""200 steps on Ray with two SGLang replicas, and 20 faults of mixed kinds at seeded moments."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from collections import Counter

import psutil
import pytest

from megarl.trainer.logs.rollouts import find_rollouts, load_rollouts

from commands import assert_no_shared_memory_is_left, assert_nothing_is_left, childless, descendants, start
from rigs import read_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.full, pytest.mark.sglang, pytest.mark.timeout(3600)]

STEPS, PROMPTS, SAMPLES, SAVE_EVERY = 200, 2, 4, 25
SCORER = """
from pathlib import Path

def reward(solution_str, **_):
    try:
        trouble = Path("trouble").read_text()
    except FileNotFoundError:
        trouble = ""
    exec(trouble)
    return sum(map(ord, solution_str)) % 7
"""
# Only the last two take the trainer's state with them.
FAULTS = {
    "kill_a_scorer": 3,
    "freeze_a_scorer": 2,
    "cut_the_scorer_off": 3,
    "delete_logs": 2,
    "edit_the_reward": 1,
    "kill_an_engine": 3,
    "freeze_an_engine": 1,
    "hang_up": 1,
    "terminate_everything": 1,
    "break_the_scorer": 1,
    "kill_a_rank": 1,
    "kill_the_driver": 1,
}


class Soak:
    """Each fault returns once it has had its effect."""

    def __init__(self, folder, args):
        self.folder, self.args, self.random, self.commands = folder, args, random.Random(0), 0
        self._start()

    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def steps_done(self):
        return [int(step) for step in re.findall(r"^step +(\d+)/\d+  reward", self.output(), re.MULTILINE)]

    def wait_until(self, condition):
        while not condition():
            assert self.process.poll() is None, self.output()[-5000:]
            time.sleep(0.05)

    def kill_a_scorer(self):
        self._signal("megarl.cluster.child", signal.SIGKILL)

    def freeze_a_scorer(self):
        self._signal("megarl.cluster.child", signal.SIGSTOP)

    def cut_the_scorer_off(self):
        with self._trouble("raise ConnectionError('no route')"):
            self._wait_for_another("seems down")

    def delete_logs(self):
        for name in ("samples", "tensorboard"):
            shutil.rmtree(self.folder / "a run" / name, ignore_errors=True)

    def edit_the_reward(self):
        (self.folder / "scorer.py").write_text("half typed (")
        self.kill_a_scorer()
        for _ in range(2):
            self._wait_for_another("  reward")
        (self.folder / "scorer.py").write_text(SCORER)

    def kill_an_engine(self, number=signal.SIGKILL):
        self.wait_until(lambda: len(childless(self.folder, "sglang::scheduler")) == 2)
        self._signal("sglang::scheduler", number)

    def freeze_an_engine(self):
        self.kill_an_engine(signal.SIGSTOP)

    def hang_up(self):
        os.killpg(self.process.pid, signal.SIGHUP)
        self._again_after(75)

    def terminate_everything(self):
        for process in descendants(self.folder):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        self._again_after(75)

    def break_the_scorer(self):
        with self._trouble("raise KeyError('a bug')"):
            self.process.wait()
        self._again_after(1)

    def kill_a_rank(self):
        min(childless(self.folder, "ray::_RayHost"), key=psutil.Process.create_time).kill()
        self._wait_for_another("Restart ")

    def kill_the_driver(self):
        self.process.kill()
        self._again_after(-signal.SIGKILL)

    def _start(self):
        with (self.folder / "output").open("a") as log:
            self.process = start(self.folder, *self.args, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)
        self.commands += 1

    def _again_after(self, status):
        assert self.process.wait() == status, self.output()[-5000:]
        assert_nothing_is_left(self.folder)
        self._start()

    def _wait_for_another(self, text):
        before = self.output().count(text)
        self.wait_until(lambda: self.output().count(text) > before)

    def _signal(self, name, number):
        self.wait_until(lambda: childless(self.folder, name))
        self.random.choice(childless(self.folder, name)).send_signal(number)

    @contextlib.contextmanager
    def _trouble(self, code):
        (self.folder / "trouble").write_text(code)
        yield
        (self.folder / "trouble").unlink()


def test_no_prompt_is_lost_or_doubled_and_nothing_is_left_over(tmp_path, tiny_run, own_temporary_folder, figure):
    (tmp_path / "scorer.py").write_text(SCORER)
    shared_memory = set(os.listdir("/dev/shm"))
    keys = [
        "cluster={devices_per_node: 2, timeout_s: 150}",
        f"rollout={{engine: sglang, samples_per_prompt: {SAMPLES}, max_response_tokens: 4}}",
        # At a higher rate, a bug that begins in the middle of a step would only have that step's last answers left out.
        "reward={function: 'scorer.py:reward', workers: 1, timeout_s: 10, max_failure_rate: 0}",
        f"run={{steps: {STEPS}, prompts_per_step: {PROMPTS}, save_every: {SAVE_EVERY}, save_rollouts: true}}",
        "data.val=null",
    ]
    soak = Soak(tmp_path, [*tiny_run, *keys])
    faults = list(Counter(FAULTS).elements())
    soak.random.shuffle(faults)
    try:
        for step, fault in zip(sorted(soak.random.sample(range(2, STEPS - 25), 20)), faults, strict=True):
            done = len(soak.steps_done())
            soak.wait_until(lambda step=step, done=done: max(soak.steps_done()[done:], default=0) >= step)
            time.sleep(soak.random.uniform(0, 0.3))
            print(f"after step {soak.steps_done()[-1]}: {fault}", flush=True)
            getattr(soak, fault)()
        assert soak.process.wait() == 0, soak.output()[-5000:]
    finally:
        soak.process.kill()

    run = tmp_path / "a run"
    trained = [t for file in find_rollouts(run / "rollouts").values() for t in load_rollouts(file)]
    expected = [(prompt, sample) for prompt in range(STEPS * PROMPTS) for sample in range(SAMPLES)]
    assert sorted((t.group, t.sample) for t in trained if t.reward is not None) == expected
    assert [row["step"] for row in read_jsonl(run / "metrics.jsonl")] == list(range(1, STEPS + 1))
    assert json.loads((run / f"checkpoints/step_{STEPS}/manifest.json").read_text())["updates"] == {"actor": STEPS}
    repeated = len(soak.steps_done()) - len(set(soak.steps_done()))
    figure("steps repeated", repeated)
    figure("commands", soak.commands)
    assert repeated <= 2 * SAVE_EVERY and soak.output().count("Restart ") == 1

    assert_nothing_is_left(tmp_path)
    assert not [name for name in os.listdir(own_temporary_folder) if not name.startswith("torchinductor_")]
    assert_no_shared_memory_is_left(shared_memory)
    assert not list(run.rglob("*.partial"))
