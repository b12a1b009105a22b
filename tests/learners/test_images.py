"""Learners with images, against transformers' class for the whole model and its own processor."""

import functools

import pytest
import torch

from megarl.config.cluster import ClusterConfig
from megarl.config.schema import AlgorithmConfig
from megarl.trainer.export import export_actor

import reference
import rigs
import vision
from probes import LearnerProbe
from rigs import SAMPLING, TEMPERATURE

pytestmark = pytest.mark.slow

LAYOUTS = {
    "one": (1, {}),
    "tp2": (2, {"tp": 2}),
    "pp2": (2, {"pp": 2}),
    "cp2": (2, {"pp": {"cp": 2}}),
    "dp2": (2, {"grad_bucket_mib": 0.01}),
    "tp2-cp2-recompute": (4, {"tp": 2, "pp": {"cp": 2}, "recompute": "full"}),
    "fsdp": (2, {"backend": "fsdp"}),
    "fsdp-recompute": (3, {"backend": "fsdp", "recompute": "full"}),
}
IN_EVERY_RUN = {
    ("see-qwen2.5", "tp2", False),
    ("see-qwen3", "tp2-cp2-recompute", True),
    ("see-qwen3", "fsdp", True),
    ("see-qwen3.5", "pp2", True),
    ("see-smolvlm", "dp2", True),
    ("see-smolvlm", "fsdp", False),
    ("see-gemma3", "fsdp", True),
}
CASES = [
    *((name, layout) for name in vision.FAMILIES for layout in LAYOUTS),
    *((name, layout) for name in vision.SPARSE for layout in ("tp2", "fsdp")),
    *((name, "fsdp") for name in vision.WHOLE),
]


@functools.cache
def seeing_and_gradient(folder):
    seeing, model = vision.Seeing(folder, folder.parent / f"{folder.name} images"), reference.load(folder)
    run = seeing.as_transformers(model)
    reference.grpo_loss(run, seeing.batch, TEMPERATURE, AlgorithmConfig(), SAMPLING.max_tokens).backward()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    return seeing, *vision.canonical(model, gradients)


@pytest.mark.parametrize(
    ("name", "layout", "trained"),
    [
        pytest.param(*case, trained, marks=() if (*case, trained) in IN_EVERY_RUN else pytest.mark.full)
        for case in CASES
        for trained in (False, True)
    ],
)
async def test_the_gradient_equals_transformers_and_the_export_has_the_tower_as_trained(
    ray_cluster, model_folder, tmp_path, figure, name, layout, trained
):
    folder, (devices, config) = model_folder(name), LAYOUTS[layout]
    seeing, expected, of_tower = seeing_and_gradient(folder)
    spec = seeing.with_tower(rigs.unclipped_spec(folder, max_tokens_per_microbatch=512, **config), trained)
    # A bias of the keys shifts all of a query's scores alike, so its gradient is rounding alone.
    noise = {name for name in of_tower if name.endswith("k_proj.bias")} if trained else set()
    expected = expected | of_tower if trained else expected
    async with rigs.actor_on(ray_cluster, devices, spec) as actor:
        metrics = await rigs.grpo_update(actor, seeing.batch)
        found = await (await rigs.probe(actor.ranks)).call(LearnerProbe.gradients)
        weights = await (await rigs.probe(actor.ranks)).call(LearnerProbe.weights)
        await export_actor(actor, ClusterConfig(bucket_mib=0.1), tmp_path / "hf", file_bytes=300_000)
    scales = {
        name: max(float(expected[name.replace("k_proj", "q_proj") if name in noise else name].abs().max()), 1e-12)
        for name in expected
    }
    error, tensor = max(
        (error / scales[name], name) for name, error in rigs.largest_errors(spec, found, expected).items()
    )
    figure("relative gradient error", error)
    assert error < 1e-4, tensor
    norm = torch.nn.utils.get_total_norm(expected.values()).item()
    assert metrics["actor/grad_norm"] == pytest.approx(norm, rel=1e-4)

    exported, report = reference.load(tmp_path / "hf", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    language_model, tower = vision.canonical(exported, {name: p.detach() for name, p in exported.named_parameters()})
    assert max(rigs.largest_errors(spec, weights, language_model | tower).values()) == 0
    before, after = rigs.stored_tensors(folder), rigs.stored_tensors(tmp_path / "hf")
    assert before.keys() == after.keys()
    assert any(after[name] != before[name] for name in spec.model.carried) == trained
