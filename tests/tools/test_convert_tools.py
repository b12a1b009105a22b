import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import rigs
import tiny

TOOLS = Path(__file__).parents[2] / "tools"


def tool(name, *args, **options):
    command = [sys.executable, TOOLS / f"convert_{name}.py", *args]
    return subprocess.run(command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options)


@pytest.mark.slow
def test_smollm2_comes_back_bit_for_bit(tmp_path):
    there = tool("hf_to_mcore", "--hf-path", tiny.SMOLLM, "--output", tmp_path / "a model", "--verify")
    assert there.returncode == 0, there.stderr
    assert "converting 100%" in there.stdout and "verified every bit" in there.stdout and "\x1b" not in there.stdout

    ours, theirs = pty.openpty()
    terminal = {"stdout": theirs, "env": os.environ | {"TERM": "xterm", "COLUMNS": "100"}}
    back = tool("mcore_to_hf", "--mcore-path", tmp_path / "a model", "--output", tmp_path / "hf", **terminal)
    assert back.returncode == 0, back.stderr
    assert "━" in os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours), os.close(theirs)

    original = rigs.open_model(tiny.SMOLLM).path
    assert rigs.stored_tensors(tmp_path / "hf") == rigs.stored_tensors(original)
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "hf" / name).read_bytes() == (original / name).read_bytes()


def test_bad_input_gets_one_line_and_status_2(tmp_path, model_folder):
    for name, flag, path, message in (
        ("hf_to_mcore", "--hf-path", tmp_path, "has no config.json"),
        ("mcore_to_hf", "--mcore-path", tmp_path / "nowhere", "is not a folder"),
        ("mcore_to_hf", "--mcore-path", model_folder("llama"), "is a Hugging Face folder already"),
    ):
        result = tool(name, flag, path, "--output", tmp_path / "out")
        assert (result.returncode, result.stderr.count("\n"), message in result.stderr) == (2, 1, True)
    assert not (tmp_path / "out").exists()
