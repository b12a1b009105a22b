"""A failure to log warns once and never ends a run, and `hf/` counts as finished only while it is whole."""

import json
import os
import resource
import shutil
import signal
from dataclasses import replace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megarl.data.tokenizer import Tokenizer
from megarl.trainer.logs.rollouts import save_rollouts
from megarl.trainer.logs.run_folder import open_run_folder

import tiny
from rigs import Notices, read_jsonl, saved_steps, train

BATCH = [replace(tiny.trajectory([1, 2], [3, 4]), reward=1.0)]


@pytest.fixture
def notices():
    return []


@pytest.fixture
def opened(recipe, model_folder, notices):
    return lambda: open_run_folder(recipe(), Tokenizer(model_folder("qwen3"), {}), notices.append)


def log(folder, step):
    folder.log_samples("train", step, BATCH)
    save_rollouts(folder.path / "rollouts", step, BATCH)
    folder.log_metrics(step, {"train/loss": step / 2})
    folder.flush()


def charted_steps(folder):
    return [event.step for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")]


def test_what_is_deleted_during_a_run_is_begun_again_with_one_warning(opened, notices):
    with opened() as folder:
        folder.continue_from(0)
        for step in (1, 2, 3):
            log(folder, step)
            for name in ("tensorboard", "samples", "rollouts"):
                shutil.rmtree(folder.path / name)
            (folder.path / "metrics.jsonl").unlink()
        log(folder, 4)
    assert sorted(notice.split()[1] for notice in notices) == ["metrics.jsonl", "rollouts/", "samples/", "tensorboard/"]
    assert charted_steps(folder.path) == [row["step"] for row in read_jsonl(folder.path / "metrics.jsonl")] == [4]
    assert (folder.path / "samples/train_4.jsonl").exists() and (folder.path / "rollouts/step_4.parquet").exists()


def test_logs_outlast_a_full_disk_and_no_metric_is_lost(opened, notices):
    """A limit on the size of files fails a write part of the way through, as a full disk does."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with opened() as folder:
        folder.continue_from(0)
        log(folder, 1)
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, ((folder.path / "metrics.jsonl").stat().st_size + 5, before[1]))
            for step in (2, 3, 4):
                log(folder, step)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
            signal.signal(signal.SIGXFSZ, handler)
        assert list(folder.read_metrics()) == [1, 2, 3, 4]
        log(folder, 5)
    assert len(notices) == 4 and all(notice.startswith("Warning: cannot write") for notice in notices)
    assert [row["step"] for row in read_jsonl(folder.path / "metrics.jsonl")] == [1, 2, 3, 4, 5]
    assert charted_steps(folder.path) == [1, 5]
    assert sorted(os.listdir(folder.path / "samples")) == ["train_1.jsonl", "train_5.jsonl"]
    assert sorted(os.listdir(folder.path / "rollouts")) == ["step_1.parquet", "step_5.parquet"]


def test_tensorboard_forgets_the_steps_that_are_done_again(opened):
    with opened() as folder:
        folder.continue_from(0)
        for step in (1, 2, 3):
            log(folder, step)
        folder.continue_from(1)
        log(folder, 2)
    assert charted_steps(folder.path) == [1, 2]


def test_a_run_that_fails_before_its_first_metrics_leaves_a_report(opened):
    with pytest.raises(ZeroDivisionError), opened() as folder:
        folder.continue_from(0)
        folder.log_samples("train", 1, [replace(BATCH[0], reward=None, failure="no judge today")])
        raise ZeroDivisionError
    assert "no judge today" in (folder.path / "report.html").read_text()


def test_huge_texts_are_shortened_in_samples_and_others_are_whole(opened):
    huge, answer = "begin" + "x" * 30_000_000 + "end", {"role": "assistant", "content": "y" * 3000}
    batch = [
        replace(BATCH[0], failure=huge, messages=[answer, {"role": "tool", "content": huge}]),
        replace(BATCH[0], messages=[{"role": "tool", "content": "", "rows": [0] * 100_000}]),
    ]
    with opened() as folder:
        folder.continue_from(0)
        folder.log_samples("train", 1, batch)
    file = folder.path / "samples/train_1.jsonl"
    assert file.stat().st_size < 100_000
    first = read_jsonl(file)[0]
    assert first["messages"][0] == answer
    for text in (first["failure"], first["messages"][1]["content"]):
        assert text.startswith("begin") and text.endswith("end") and "characters left out" in text


@pytest.mark.parametrize("listed", [True, False], ids=["this release", "an earlier release"])
@pytest.mark.parametrize("pattern", ["*-00001-*.safetensors", "config.json", "tokenizer.json"])
def test_a_model_is_finished_until_one_of_its_files_is_cut_short(opened, model_folder, notices, pattern, listed):
    with opened() as folder:
        with folder.new_model(3) as path:
            shutil.copytree(model_folder("qwen3"), path)
        name = next(folder.model.glob(pattern)).name
        if not listed:
            (folder.model / ".files").unlink()
        config = json.loads((folder.model / "config.json").read_text())
        (folder.model / "config.json").write_text(json.dumps(config | {"mine": 1}))
        (folder.model / "mine.safetensors").write_text("not a model")
        assert (folder.model_step(), (folder.model / ".step").read_text()) == (3, "3\n")
        os.truncate(folder.model / name, (folder.model / name).stat().st_size - 10)
        assert folder.model_step() is None and name in notices[-1]
        (folder.model / name).unlink()
        assert folder.model_step() is None or (not listed and name == "tokenizer.json")


def test_an_export_that_fails_leaves_no_partial_folder(opened):
    with opened() as folder, pytest.raises(OSError, match="full"), folder.new_model(3) as path:
        path.mkdir()
        path.with_name(f".{path.name}.partial").mkdir()
        raise OSError("the disk is full")
    assert os.listdir(folder.path) == [".megarl.lock"]


@pytest.mark.slow
async def test_a_run_with_no_log_that_can_be_written_ends_well_and_a_damaged_model_is_exported_again(recipe, tmp_path):
    run, names = tmp_path / "run", ("tensorboard", "samples", "rollouts", "profiles")

    class Obstructing(Notices):
        def step(self, step, total, metrics):
            if step == 1 and metrics:
                for name in names:
                    shutil.rmtree(run / name, ignore_errors=True)
                    (run / name).touch()
                (run / "metrics.jsonl").unlink()
                (run / "metrics.jsonl").mkdir()

    loaded = recipe("run={steps: 3, save_rollouts: true, profile_steps: [2]}")
    notices = await train(loaded, Obstructing())
    assert "Done." in notices and saved_steps(run) == [3] and (run / "report.html").exists()
    assert all(notices.count(f"cannot write {name}") == 1 for name in (*names, "metrics.jsonl"))

    weights = (run / "hf/model.safetensors").read_bytes()
    (run / "hf/model.safetensors").write_bytes(weights[:-100])
    assert "exported again" in await train(loaded)
    assert (run / "hf/model.safetensors").read_bytes() == weights
