"""MLflow and SwanLab, offline, read back what a run logged."""

import json
import math
import signal
import sys

import pytest

from megarl.data.tokenizer import Tokenizer
from megarl.trainer.logs.run_folder import open_run_folder

pytestmark = pytest.mark.slow
VAL = "val-core/openai/gsm8k/reward/mean@1"


@pytest.fixture
def log(recipe, model_folder):
    """Logs one step as a command of its own, and returns its notices."""

    def run(step, *keys, more=()):
        notices, given = [], recipe("reward.kwargs={word: Zqprivate}", f"run.steps={step}", *keys)
        with open_run_folder(given, Tokenizer(model_folder("qwen3"), {}), notices.append) as folder:
            before = signal.getsignal(signal.SIGINT)
            folder.continue_from(step - 1)
            assert signal.getsignal(signal.SIGINT) is before
            folder.log_metrics(step, {"actor/grad_norm": step / 3, VAL: step / 4, "reward/failed": 0, **dict(more)})
        assert step in folder.read_metrics()
        return "\n".join(notices)

    return run


def test_mlflow_reads_back_a_resumed_run_as_one(log, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    odd = {"val-core//../数学 (easy)/reward": 1.0, "actor/kl": math.nan}
    assert "Warning" not in log(1, "run.mlflow.project=2026") + log(2, "run.mlflow.project=2026", more=odd)
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/run/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("2026").experiment_id])
    for name, divisor in {"actor/grad_norm": 3, VAL.replace("@", "_at_"): 4}.items():
        history = client.get_metric_history(run.info.run_id, name)
        assert [(point.step, point.value) for point in history] == [(1, 1 / divisor), (2, 2 / divisor)]
    assert run.data.metrics["val-core/_/_/数学 _easy_/reward"] == 1
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert (run.data.params["run.steps"], run.data.tags["run.steps"]) == ("1", "2")
    assert b"Zqprivate" not in (tmp_path / "run/mlflow/mlflow.db").read_bytes()


def test_mlflows_file_is_in_the_run_folder_whatever_that_is_called(log, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "runs/数学 top10%20b?v2"
    assert "Warning" not in log(1, "run.mlflow.project=sums", f"run.dir={folder}")
    assert b"actor/grad_norm" in (folder / "mlflow/mlflow.db").read_bytes() and [*folder.parent.iterdir()] == [folder]


def test_mlflow_begins_a_new_run_at_a_new_address_and_never_shows_its_password(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in (1, 2):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/{step}.db?password=Zqhunter2pass")
        notices = log(step, "run.mlflow.project=sums")
        assert "MLflow: run" in notices and "Warning" not in notices and "Zqhunter" not in notices


def test_swanlab_reads_back_each_step_under_one_id(log, tmp_path, monkeypatch):
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    monkeypatch.setenv("SWANLAB_ROOT", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "argv", ["megarl", "Zqprivate"])
    for step in (1, 2):
        assert "SwanLab: offline" in (notices := log(step, "run.swanlab.project=sums")) and "Warning" not in notices
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    records = []
    for file in (files := list((tmp_path / "run/swanlab").rglob("*.swanlab"))):
        (reader := DataStoreReader()).open(file)
        records += map(Record.FromString, reader)
        reader.close()
    assert [file.name for file in files] == [f"run-{(tmp_path / 'run/swanlab/id').read_text()}.swanlab"] * 2
    points = {(r.scalar.key, r.scalar.step, r.scalar.value.number) for r in records if r.HasField("scalar")}
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert points == {(name, row["step"], row[name]) for row in rows for name in row.keys() - {"step"}}
    written = b"".join(file.read_bytes() for file in (tmp_path / "run/swanlab").rglob("*") if file.is_file())
    assert b"samples_per_prompt" in written and b"Zqprivate" not in written


@pytest.mark.parametrize("name", ["mlflow", "swanlab"])
def test_a_missing_tracker_is_only_a_warning_that_says_what_to_install(log, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"pip install {name}" in log(1, f"run.{name}.project=sums")
