"""A model that FSDP2 cannot pack gets a notice with the reason."""

import pytest

from megarl.planner import shortcuts
from megarl.trainer.preflight.prepare import prepare
from megarl.trainer.preflight.supervised import prepare_sft

from rigs import write_jsonl


@pytest.fixture
def packing_notices(recipe, model_folder, tmp_path):
    def collect(model, command="train"):
        rows = write_jsonl(tmp_path / "both.jsonl", [{"prompt": "1 + 1", "response": "2"}])
        loaded = recipe(
            f"model.path={model_folder(model)}", "actor.backend=fsdp", f"data.train={rows}", command=command
        )
        (prepare if command == "train" else prepare_sft)(loaded, (notices := []).append)
        return [notice for notice in notices if "packing is off" in notice]

    shortcuts._tried.cache_clear()
    yield collect
    shortcuts._tried.cache_clear()


def test_a_model_that_cannot_be_packed_says_why(packing_notices):
    (notice,) = packing_notices("gemma2")
    assert "is not plain attention" in notice and packing_notices("gemma2", "sft") == [notice]
    assert packing_notices("qwen3") == []


def test_a_probe_that_raises_gives_its_error(packing_notices, monkeypatch):
    def needs_a_gpu(folder):
        raise RuntimeError("this kernel needs a GPU")

    monkeypatch.setattr("megarl.learners.fsdp.shortcuts._miniature", needs_a_gpu)
    (notice,) = packing_notices("gemma2")
    assert "RuntimeError: this kernel needs a GPU" in notice
