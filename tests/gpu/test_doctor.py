"""`megarl doctor RECIPE` on CUDA, in bf16 and with offload."""

import published
import pytest

from megarl.doctor.examination import examine_recipe
from megarl.learners.group import LearnerGroup
from megarl.trainer.stopping import Stop

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


def examine(recipe):
    findings = []
    examine_recipe(recipe, "train", findings.append, Stop())
    return findings


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3", ["algorithm={name: ppo, kl_coef: 0.001}"]),
        ("deepseek-fp8", ["algorithm.routing_replay=true"]),
        *((name, ["algorithm.name=ppo"]) for name in published.DENSE),
        *((name, ["algorithm.routing_replay=true"]) for name in published.SPARSE),
        ("olmo3", ["actor={backend: fsdp, lora: {rank: 8}}"]),
        pytest.param("qwen2", ["cluster.devices_per_node=2", "actor.parallel.tp=2"], marks=pytest.mark.gpu(count=2)),
    ],
)
def test_the_doctor_passes_a_sound_run(recipe, model_folder, name, keys):
    findings = examine(recipe("cluster.device=cuda", f"model.path={model_folder(name)}", *keys))
    assert findings[-1][:2] == ("ok", "export"), findings[-1].text
    assert "in bfloat16" in findings[0].text and " x cuda " in findings[1].text


def test_the_doctor_finds_a_halved_gradient(recipe, monkeypatch):
    async def train(group, updates, *args):
        return await original(group, [[s.with_fields(weight=s.weight / 2) for s in updates[0]]], *args)

    original = LearnerGroup.train
    monkeypatch.setattr(LearnerGroup, "train", train)
    assert examine(recipe("cluster.device=cuda"))[-1][:2] == ("problem", "gradient")


def test_the_doctor_names_the_step_in_which_a_users_loss_mixes_in_a_host_tensor(recipe, tmp_path):
    loss = "import torch\n\ndef loss(tokens, _):\n    return -tokens.log_probs * torch.ones(len(tokens.log_probs))\n"
    (tmp_path / "own.py").write_text(loss)
    problem = examine(recipe("cluster.device=cuda", f"algorithm.loss={tmp_path}/own.py:loss"))[-1]
    assert problem[:2] == ("problem", "step 1") and problem.text.startswith("while training: ")
