"""Several runs in one process, as in a notebook. On one device, a run imports its engine into that process."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys, megarl
for number, key in enumerate(sys.argv[1:]):
    result = megarl.train("recipe.yaml", "run.steps=1", f"run.dir=run{number}", key)
    print("finished", key, len(result.metrics))
"""


@pytest.mark.full
@pytest.mark.sglang
@pytest.mark.vllm
@pytest.mark.parametrize("engines", [("sglang", "vllm"), ("vllm", "sglang")], ids="-".join)
def test_a_run_on_an_engine_can_be_followed_by_one_on_the_other_and_by_one_on_ray(recipe, tmp_path, engines):
    keys = [*(f"rollout.engine={engine}" for engine in engines), "cluster.devices_per_node=2"]
    from_earlier_tests = ("RAY_", "SGLANG_", "MEGARL_VLLM_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(from_earlier_tests)}
    command = [sys.executable, "-c", SCRIPT, *keys]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    finished = [line for line in done.stdout.splitlines() if line.startswith("finished")]
    assert finished == [f"finished {key} 1" for key in keys], done.stderr
    assert "Failed to import" not in done.stdout + done.stderr  # vLLM's warning about its kernels
