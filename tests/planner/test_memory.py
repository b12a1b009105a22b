"""The planner's bytes against those of real Megatron ranks."""

from dataclasses import replace

import numpy as np
import published
import pytest

from megarl.algorithms.objectives import LikelihoodObjective
from megarl.cluster.launch import open_cluster
from megarl.config.cluster import ClusterConfig
from megarl.config.loading import load_recipe
from megarl.config.roles import CRITIC, REFERENCE
from megarl.learners.fsdp import network
from megarl.planner.memory import Rank, Workload, rank_of
from megarl.planner.shortcuts import savings_of
from megarl.sample import Sample
from megarl.weights.layouts.megatron import megatron_coordinates

import rigs
import tiny
from probes import LearnerProbe

pytestmark = pytest.mark.slow


def ranks_of(spec, devices):
    parallel, itemsize = spec.config.parallel, {"float32": 4, "bfloat16": 2}[spec.dtype]
    stages = [megatron_coordinates(rank, devices, parallel).pp for rank in range(devices)]
    return [Rank(spec.architecture, parallel, devices, stage, itemsize) for stage in stages]


@pytest.mark.parametrize(
    ("name", "devices", "tp", "others", "dtype"),
    [
        ("qwen2", 3, 1, {}, "float32"),
        ("llama", 4, 1, {"pp": 2, "vpp": 2}, "bfloat16"),  # a tied head
        ("qwen3", 4, 2, {"cp": 2}, "bfloat16"),
        ("mixtral", 4, 2, {"ep": 2}, "float32"),
        ("deepseek", 6, 1, {"pp": 2, "first_layers": 1, "ep": 3}, "bfloat16"),
        ("qwen3.5-moe-vl", 4, 2, {"cp": 2, "ep": 2}, "bfloat16"),
        ("gpt-oss-mxfp4", 4, 2, {"pp": 2, "ep": 2}, "bfloat16"),
        *(pytest.param(name, 4, 2, {"pp": 2}, "float32", marks=pytest.mark.full) for name in published.FAMILIES),
    ],
)
async def test_weight_gradient_and_optimizer_bytes_are_the_live_tensors(
    ray_cluster, model_folder, name, devices, tp, others, dtype
):
    spec = rigs.learner_spec(model_folder(name), tp, others, dtype)
    others = [replace(spec, role=CRITIC), replace(spec, role=REFERENCE, frozen=True)]
    async with rigs.learners_on(ray_cluster, devices, spec, others) as (actor, rest):
        await actor.train([tiny.token_mean(tiny.awkward_batch())], LikelihoodObjective(), 1e-3)
        for role in (actor, *rest.values()):
            live = await (await rigs.probe(role.ranks)).call(LearnerProbe.storage_bytes)
            planned = [rank.state(not role.spec.frozen)._asdict() for rank in ranks_of(role.spec, devices)]
            assert [{"gradients": 0, "optimizer": 0} | own for own in live] == planned, role.spec.role


WIDER = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 600, "max_position_embeddings": 512}
EXPERTS = {"moe_intermediate_size": 96}
RECURRENT = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
LATENT = EXPERTS | {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}


@pytest.mark.parametrize(
    ("name", "changes", "devices", "tp", "others", "dtype", "recompute"),
    [
        ("llama", {}, 1, 1, {}, "float32", "none"),
        ("llama", {"vocab_size": 16000}, 1, 1, {}, "float32", "none"),  # the head has the most
        ("qwen3", {}, 1, 1, {}, "bfloat16", "selective"),
        ("qwen2", {}, 1, 1, {}, "float32", "full"),
        ("qwen2", {}, 4, 2, {"cp": 2}, "float32", "none"),
        ("mistral", {}, 2, 1, {"pp": 2, "vpp": 2}, "float32", "none"),
        ("qwen3-moe", EXPERTS, 2, 2, {"ep": 2}, "float32", "none"),
        ("deepseek", LATENT, 2, 1, {"pp": 2}, "bfloat16", "none"),
        ("deepseek", LATENT, 1, 1, {}, "float32", "full"),
        ("qwen3.5", RECURRENT, 1, 1, {}, "float32", "none"),
        ("qwen3.5-moe", RECURRENT | EXPERTS, 2, 2, {"ep": 2}, "bfloat16", "none"),
        ("gpt-oss", {}, 1, 1, {}, "float32", "none"),
        ("gemma3", {}, 1, 1, {}, "float32", "none"),
    ],
)
async def test_the_activation_estimate_is_within_a_quarter_of_the_peak(
    ray_cluster, tmp_path, figure, name, changes, devices, tp, others, dtype, recompute
):
    spec = rigs.learner_spec(tiny.save_model(name, tmp_path, **WIDER | changes), tp, others, dtype, recompute=recompute)
    random, count = np.random.default_rng(0), 4 if "pp" in others else 1
    prompts = random.integers(600, size=(count, 32))
    shares = [[Sample(prompt, random.integers(600, size=121), weight=1e-3) for _ in range(4)] for prompt in prompts]
    async with rigs.actor_on(ray_cluster, devices, spec) as actor:
        peaks = await (await rigs.probe(actor.ranks)).call(LearnerProbe.peak_bytes, shares, LikelihoodObjective())
    work = Workload(512, 153, count, recompute, trained=True, device="cpu")
    ratios = [rank.activations(work) / peak for rank, peak in zip(ranks_of(spec, devices), peaks, strict=True)]
    figure("estimate as % of the peak", round(100 * max(ratios, key=lambda ratio: abs(ratio - 1))))
    assert all(0.75 < ratio < 1.25 for ratio in ratios), ratios


GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "attn_logit_softcapping": None}
GPT_OSS |= {"attention_dropout": 0.1}  # which makes it a generic model


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        (GPT_OSS, "bfloat16"),
        (GPT_OSS, "float32"),
        ({}, "bfloat16"),
        ({"vocab_size": 40000}, "bfloat16"),  # its capped logits all exist at once
    ],
)
async def test_the_estimate_holds_for_a_model_with_eager_attention(tmp_path, figure, monkeypatch, changes, dtype):
    monkeypatch.setattr(network, "_NOT_IMPLEMENTED", ("softcap", "s_aux"))  # so that a model with sinks is not packed
    folder = tiny.save_model("gemma2", tmp_path, max_position_embeddings=512, **changes)
    spec = rigs.learner_spec(folder, dtype=dtype, backend="fsdp")
    tokens = np.random.default_rng(0).integers(100, size=512)
    sample = Sample(tokens[:8], tokens[8:], weight=1e-3)
    async with open_cluster(ClusterConfig(), "cpu") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
        probes = await rigs.probe(actor.ranks)
        (peak,) = await probes.call(LearnerProbe.peak_bytes, [[sample]], LikelihoodObjective())
    recipe = load_recipe({"model": {"path": str(folder)}, "data": {"train": "unread"}}, [], "plan")
    work = Workload(512, 512, 1, "none", True, "cpu", savings_of(recipe, "actor", spec.architecture))
    ratio = rank_of(spec.architecture, spec.config, 1, 0, 4 if dtype == "float32" else 2).activations(work) / peak
    figure("estimate as % of the peak", round(100 * ratio))
    assert 0.75 < ratio < 1.25
