"""A stock PyTorch image has few of megarl's dependencies, and one device must train there all the same."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ABSENT = ("ray", "sglang", "vllm", "openai", "mcp", "math_verify", "wandb", "mlflow", "swanlab")
CHECK = Path(__file__).parents[1] / "benchmarks/gpu_check.py"


def test_one_device_trains_without_the_packages_that_such_an_image_lacks(tiny_run, tmp_path):
    script = f"import sys; sys.modules.update(dict.fromkeys({ABSENT})); from megarl.cli.app import main; main()"
    subprocess.run([sys.executable, "-c", script, *tiny_run, "run.steps=1", "data.val=null"], cwd=tmp_path, check=True)
    assert (tmp_path / "a run/hf/config.json").exists()


def test_the_gpu_check_writes_why_it_failed_on_a_machine_with_no_gpu(tmp_path):
    command = [sys.executable, CHECK, "--wheels", tmp_path]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    results = json.loads((tmp_path / "gpu-results.json").read_text())
    assert done.returncode == 1
    assert list(results["errors"]) == ["machine"] and "cuda" in results["errors"]["machine"].lower()
