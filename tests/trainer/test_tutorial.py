"""The tutorial works when a reader saves its files and runs its commands, in the page's order."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import chats
import tiny
from commands import MEGARL
from rigs import read_jsonl

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
# A file is a block under its name. A command is an `sh` block, and the `text` block after it is its output.
FILES = re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
COMMANDS = re.findall(r"^```sh\n(.*)\n```", PAGE, re.MULTILINE)
QUOTED_OUTPUTS = re.findall(r"^```text\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def follow_the_tutorial(folder, *overrides):
    """Save the page's files, run its commands with these overrides for megarl, and return each command's output."""
    for name, content in FILES:
        (folder / name).write_text(content)
    outputs = []
    for command in COMMANDS:
        program, *arguments = shlex.split(command)
        argv = {"megarl": [*MEGARL, *arguments, *overrides], "python": [sys.executable, *arguments]}[program]
        outputs.append(subprocess.run(argv, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout)
    return outputs


def test_the_tutorials_commands_run_with_a_tiny_model(tmp_path):
    tiny.save_model("llama", tmp_path / "model", vocab_size=260, eos_token_id=0, max_position_embeddings=2048)
    chats.save_tokenizer("plain", tmp_path / "model")
    preview, training, curves, classified = follow_the_tutorial(tmp_path, "model.path=model", "run.steps=2")

    independent_of_the_model = r"Review: .*|ground truth: .*|reward: .*|Read \d+ rows.*"
    assert re.findall(independent_of_the_model, preview) == re.findall(independent_of_the_model, QUOTED_OUTPUTS[0])
    assert re.search(r"^step 2/2  reward .* length .* entropy .* grad .* gap .* val default ", training, re.MULTILINE)
    assert re.findall(r"step +(\d+)  validation reward", curves) == ["0", "2"]
    assert classified.count(" -> ") == 2
    assert (tmp_path / "runs/reviews/report.html").exists()
    last_step = read_jsonl(tmp_path / "runs/reviews/metrics.jsonl")[-1]
    assert {"critic/score/mean", "reward/right/mean"} <= last_step.keys()


@pytest.mark.full
def test_the_tutorial_as_written_teaches_the_model(tmp_path):
    preview, training, curves, _ = follow_the_tutorial(tmp_path)

    assert preview.split() == QUOTED_OUTPUTS[0].split()
    # Rounding on another machine changes the samples, so the page's own figures cannot be required.
    first, _, last = map(float, re.findall(r"validation reward (\S+)", curves))
    assert last >= first + 0.2
    # Whether the planner warns of memory depends on what other tests are using.
    assert "Warning" not in training.replace("Warning: by estimate this run does not fit", "")
