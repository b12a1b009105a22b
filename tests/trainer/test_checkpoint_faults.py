"""Saves that fail, checkpoints that are damaged, and which ones are kept."""

import errno
import json
import os
import resource
import shutil
import threading
from pathlib import Path

import pytest

from megarl.cluster.memory import free_host_bytes
from megarl.errors import InputError, RunError
from megarl.learners import state_files
from megarl.trainer.checkpoints import folder as checkpoint_folder
from megarl.trainer.checkpoints import models, saving
from megarl.weights.files import durable

from rigs import Notices, column, outcome, saved_steps, train

pytestmark = pytest.mark.slow

EACH_STEP = "run={steps: 3, save_every: 1, keep_checkpoints: 1, save_hf: true}"
STAGES = [
    (checkpoint_folder.CheckpointFolder, "begin"),
    (state_files, "write_chunks"),
    (saving, "export_actor"),
    (models, "write_index"),
    (models, "copy_settings"),
    (checkpoint_folder, "write_manifest"),
    (durable, "flush_folder"),
    (checkpoint_folder, "publish_folder"),
]


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


async def test_a_failure_at_each_stage_of_a_save_leaves_the_last_checkpoint_whole(recipe, tmp_path, monkeypatch):
    await train(recipe(EACH_STEP, f"run.dir={tmp_path}/unbroken"))
    await train(recipe(EACH_STEP, "run.steps=1"))
    for owner, name in STAGES:
        notices = Notices()
        with monkeypatch.context() as patch, pytest.raises(RunError, match=r"step 2 was not saved.*No space left"):
            patch.setattr(owner, name, full_disk)
            await train(recipe(EACH_STEP), notices)
        assert any(notice.startswith("Resuming after step 1") for notice in notices), name
        assert os.listdir(tmp_path / "run/checkpoints") == ["step_1"], name

    unlink, removed = Path.unlink, []

    def failing_halfway(file, **options):
        removed.extend([file] * ("step_1" in file.parts))
        return full_disk() if "step_1" in file.parts and len(removed) > 4 else unlink(file, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", failing_halfway)
        assert "Could not remove an old checkpoint" in await train(recipe(EACH_STEP, "run.steps=2"))
    (tmp_path / "run/checkpoints/.step_3.killed.partial/actor").mkdir(parents=True)
    await train(recipe(EACH_STEP))
    assert os.listdir(tmp_path / "run/checkpoints") == ["step_3"]
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize("in_background", [True, False])
async def test_a_write_that_the_system_cuts_short_is_explained(recipe, tmp_path, in_background):
    await train(recipe("run.steps=1"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Limiting(Notices):
        def phase(self, name):
            if name == "saving":
                resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))

    try:
        with pytest.raises(RunError, match=r"step 2 was not saved.*__0_0\.distcp: \[Errno 27\] File too large$"):
            await train(recipe(f"run.save_in_background={in_background}"), Limiting())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "run/checkpoints") == ["step_1"]


def flip(file):
    data = bytearray(file.read_bytes())
    data[5000] ^= 1
    file.write_bytes(data)


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))


async def test_a_damaged_or_newer_checkpoint_is_named_and_kept_and_the_last_good_one_is_used(recipe, tmp_path):
    ppo = ("algorithm.name=ppo", "run={steps: 3, save_every: 1}")
    await train(recipe(*ppo, f"run.dir={tmp_path}/unbroken"))
    await train(recipe(*ppo, "run.steps=2", f"run.dir={tmp_path}/start"))
    for name, harm, message in (
        ("actor/__0_0.distcp", lambda file: os.truncate(file, 1000), "has 1000 bytes"),
        ("critic/__0_0.distcp", flip, "is damaged where it holds"),  # which is found after the actor has loaded
        ("actor/.metadata", flip, "was changed"),
        ("critic/.metadata", os.unlink, "is missing"),
        ("manifest.json", os.unlink, "is missing"),
        ("manifest.json", lambda file: os.truncate(file, 100), "is damaged"),
        ("manifest.json", lambda file: edit(file, '"prompts_drawn": 8', '"prompts_drawn": 9'), "was changed"),
        ("manifest.json", lambda file: edit(file, 'version": 1', 'version": 2'), "has format version 2, from a newer"),
    ):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        shutil.copytree(tmp_path / "start", tmp_path / "run")
        harm(file := tmp_path / "run/checkpoints/step_2" / name)
        notices = await train(recipe(*ppo))
        assert f"{file} {message}" in notices and "Resuming after step 1" in notices
        assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
        assert (tmp_path / "run/checkpoints/unusable/step_2/actor/config.json").exists()

    flip(tmp_path / "run/checkpoints/step_3/actor/__0_0.distcp")
    before = outcome(tmp_path / "run")
    os.unlink(tmp_path / "run/checkpoints/step_2/manifest.json")
    with pytest.raises(InputError, match=r"no checkpoint in .* can be used \(step_3, step_2\)"):
        await train(recipe(*ppo, "run.steps=4"))
    assert (outcome(tmp_path / "run"), saved_steps(tmp_path / "run")) == (before, [2, 3])


async def test_a_passing_read_error_condemns_no_checkpoint(recipe, tmp_path, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    await train(recipe("run.save_every=1"))
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"cannot read .*Stale file handle"):
        patch.setattr(os, "preadv", stale)
        await train(recipe("run.steps=3"))
    assert "Resuming after step 2" in await train(recipe("run.steps=3"))


async def test_a_manifest_that_an_editor_saved_again_still_holds(recipe, tmp_path):
    await train(recipe())
    file = tmp_path / "run/checkpoints/step_2/manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert "Resuming after step 2" in await train(recipe("run.steps=3"))


@pytest.mark.parametrize("metric", [None, "-actor/grad_norm"])
async def test_the_best_are_kept_beside_the_last_and_so_are_a_users_files(recipe, tmp_path, metric):
    folder = tmp_path / "run"
    options = {"save_every": 1, "eval_every": 1, "keep_checkpoints": 1, "keep_best": 2, "best_metric": metric}
    shared = (f"run={json.dumps(options)}", f"data.val={tmp_path}/rows.jsonl")
    await train(recipe(*shared, "run.steps=3"))
    (tmp_path / "rewards.py").write_text("def digits(solution_str, **_):\n    return -1 - len(solution_str)\n")
    await train(recipe(*shared, "run.steps=7"))  # with lower rewards than any before
    if metric is None:
        scores = list(map(sum, zip(*(column(folder, f"val-core/{s}/reward/mean@1")[1:] for s in "ab"), strict=True)))
    else:
        scores = [-norm for norm in column(folder, "actor/grad_norm")]
    best = sorted(range(1, 8), key=lambda step: (scores[step - 1], step))[-2:]
    assert saved_steps(folder) == sorted({7, *best}) != [6, 7]

    (folder / "checkpoints/step_7/actor/notes.txt").write_text("mine")
    await train(recipe("run={steps: 8, keep_checkpoints: 2}"))
    (folder / "checkpoints/step_7/actor/chat_template.jinja").write_text("edited")
    await train(recipe("run={steps: 9, keep_checkpoints: 1}"))
    left = [str(file.relative_to(folder / "checkpoints")) for file in folder.glob("checkpoints/step_[1-8]/**/*")]
    assert sorted(left) == ["step_7/actor", "step_7/actor/chat_template.jinja", "step_7/actor/notes.txt"]


async def test_a_misspelt_best_metric_prunes_nothing(recipe, tmp_path):
    notices = await train(recipe(EACH_STEP, "run={keep_best: 1, best_metric: actor/entrophy}"))
    assert "did you mean actor/entropy?" in notices and saved_steps(tmp_path / "run") == [1, 2, 3]


@pytest.mark.parametrize("free_bytes", [1 << 40, 1 << 20])
async def test_training_goes_on_during_the_write_if_memory_allows(recipe, tmp_path, monkeypatch, free_bytes):
    write, trained_on, threads = state_files.write_chunks, threading.Event(), []

    class Watching(Notices):
        def step(self, step, total, metrics):
            if step == 3:
                trained_on.set()

    def held(*args):
        threads.append(threading.current_thread() is threading.main_thread())
        assert threads[-1] or trained_on.wait(60)
        return write(*args)

    await train(recipe("run.steps=2", f"run.dir={tmp_path}/unbroken"))
    monkeypatch.setattr(state_files, "write_chunks", held)
    monkeypatch.setattr(state_files, "free_host_bytes", lambda: free_bytes)
    await train(recipe("run={steps: 4, save_every: 2}"), Watching())
    assert threads == [free_bytes == 1 << 20] * 2
    ours, theirs = (tmp_path / name / "checkpoints/step_2/actor/__0_0.distcp" for name in ("run", "unbroken"))
    assert ours.read_bytes() == theirs.read_bytes()  # though step 3 changed the model meanwhile


@pytest.mark.parametrize(
    ("line", "folder", "limit", "counts"),
    [
        ("0::/job/step", "job", "memory.max", "anon 300\nfile 500\nshmem 100"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 400\ntotal_cache 500"),
    ],
)
def test_a_jobs_memory_limit_counts_and_its_page_cache_does_not(tmp_path, line, folder, limit, counts):
    (tmp_path / "membership").write_text(line + "\n")
    for group, size in ((tmp_path / folder, "1000"), (tmp_path / folder / "step", "max")):
        group.mkdir(parents=True)
        (group / limit).write_text(size + "\n")
        (group / "memory.stat").write_text(counts)
    assert free_host_bytes(tmp_path, tmp_path / "membership") == 600


async def test_a_checkpoint_gets_its_name_only_once_its_files_and_the_metrics_are_on_the_disk(
    recipe, tmp_path, monkeypatch
):
    flushed, fsync, run = [], os.fsync, tmp_path / "run"

    def noting(descriptor):
        flushed.append((os.fstat(descriptor).st_ino, (run / "checkpoints/step_2").exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    await train(recipe("run.save_in_background=false"))
    for file in (*(run / "checkpoints/step_2").rglob("*"), run / "metrics.jsonl", run / "config.yaml"):
        assert (file.stat().st_ino, False) in flushed, file
    assert ((run / "checkpoints").stat().st_ino, True) in flushed
