"""FP8 rollout in real SGLang, against a quantiser that takes each whole matrix one block at a time."""

import json
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from megarl.agents.single_turn import Episode, single_turn
from megarl.config.parallel import EngineParallel
from megarl.models.layout import slices
from megarl.trajectory import Prompt
from megarl.weights.layouts.engines import sglang_layout
from megarl.weights.sync.buckets import as_matrix

import reference
import rigs
import tiny
from probes import EngineProbe, LearnerProbe

pytestmark = [pytest.mark.slow, pytest.mark.sglang]

# At TP2 the trainer's shards end in the middle of blocks: 192 of the MLP's 384, and single heads of 64.
DENSE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 2}
WIDE_HEADS = DENSE | {"head_dim": 128}
LATENT = DENSE | {"intermediate_size": 256, "num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128}
LATENT |= {"qk_nope_head_dim": 56, "v_head_dim": 64, "head_dim": 8, "moe_intermediate_size": 128, "n_shared_experts": 1}
LINEAR = WIDE_HEADS | {"layer_types": ["linear_attention", "full_attention"], "moe_intermediate_size": 128}
LINEAR |= {"linear_key_head_dim": 64, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 128}
FULL = pytest.mark.full


def by_element(scales, shape):
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


@pytest.mark.parametrize(
    ("name", "sizes", "parallel", "engine", "config", "quantised"),
    [
        pytest.param("qwen2", DENSE, {"tp": 2}, (1, 1, 1), {}, "q_proj k_proj v_proj o_proj mlp", id="tp2"),
        pytest.param(
            "qwen3",
            WIDE_HEADS | {"tie_word_embeddings": False},
            {"pp": 2},
            (2, 1, 1),
            {},
            "q_proj k_proj v_proj o_proj",
            id="pp2",
            marks=FULL,
        ),
        pytest.param(
            *("deepseek", LATENT, {"ep": 2}, (2, 2, 1), {}),
            "q_a_proj q_b_proj kv_a_proj_with_mqa o_proj 0.mlp mlp.experts",
            id="ep2",
            marks=FULL,
        ),
        pytest.param(
            *("qwen3.5-moe", LINEAR, {"tp": 2, "ep": 2}, (1, 1, 1), {"lora": {"rank": 4, "experts": True}}),
            "q_proj k_proj v_proj o_proj in_proj_qkv in_proj_z out_proj experts shared_expert",
            id="linear-attention-lora",
            marks=FULL,
        ),
        pytest.param(
            *("mixtral", DENSE | {"intermediate_size": 256}, {}, (2, 1, 1), {"backend": "fsdp"}, "experts"),
            id="fsdp",
            marks=FULL,
        ),
    ],
)
async def test_each_weight_and_scale_has_the_bits_of_quantising_the_whole_matrix(
    ray_cluster, tmp_path, figure, name, sizes, parallel, engine, config, quantised
):
    folder = tiny.save_model(name, tmp_path / "model", spread=0.05, **sizes)
    spec = rigs.learner_spec(folder, pp=parallel, offload=True, **config)
    async with rigs.parts_on(ray_cluster, 2, spec, "sglang", engine, fp8=True) as parts:
        hybrid = parts.hybrid_engine
        await hybrid.publish()
        async with rigs.training_step(hybrid):
            await rigs.grpo_update(parts.actor, tiny.awkward_batch(), lr=1e-2)
            trained = rigs.canonical(spec, *await (await rigs.probe(parts.actor.ranks)).call(LearnerProbe.served))
        replicas = await (await rigs.probe(hybrid.engines, EngineProbe)).call(EngineProbe.weights)
        prompt = Prompt(np.array([5, 17, 100, 64], np.int32))
        answer = await single_turn(Episode(prompt, 0, 0, replace(rigs.SAMPLING, stop_tokens=()), (0,)), parts.router)
    assert hybrid.metrics["sync/bytes_moved"] == hybrid.metrics["sync/bytes_minimum"]

    matrices = (key for key, tensor in trained.items() if tensor.ndim == 2)
    expected = {
        key: tiny.in_fp8(trained[key]) for key in matrices if any(f".{part}." in key for part in quantised.split())
    }
    for ranks in replicas:
        for rank, parameters in enumerate(ranks):
            for piece in sglang_layout(spec.architecture, EngineParallel(*engine), rank).pieces:
                if piece.parameter not in parameters and piece.tensor not in expected:
                    continue  # SGLang saves a parameter that has two names only once. The log-probs below cover it
                held, at = as_matrix(parameters[piece.parameter]), slices(piece.locate(piece.box))
                if piece.tensor not in expected:
                    assert held.dtype == torch.float32 and held[at].equal(trained[piece.tensor][slices(piece.box)]), (
                        piece
                    )
                    continue
                values, scales = expected[piece.tensor]
                held_scales = by_element(as_matrix(parameters[f"{piece.parameter}_scale_inv"]), held.shape)
                assert held[at].view(torch.uint8).equal(values[slices(piece.box)].view(torch.uint8)), piece
                assert held_scales[at].equal(by_element(scales, values.shape)[slices(piece.box)]), piece

    rounded = {key: values.float() * by_element(scales, values.shape) for key, (values, scales) in expected.items()}
    for file in folder.glob("model*"):
        file.unlink()
    shapes = spec.architecture.full_shapes()
    save_file(
        {key: value.view(shapes[key]) for key, value in (trained | rounded).items()}, folder / "model.safetensors"
    )
    table = reference.distributions(reference.load(folder), prompt.tokens, answer.response, rigs.TEMPERATURE).detach()
    gap = np.abs(answer.engine_log_probs - table[range(len(table)), answer.response].numpy()).max()
    figure("gap to transformers with the dequantised weights", gap)
    assert gap < 1e-4


async def test_a_tiny_model_learns_with_the_correction_that_fp8_turns_on(recipe, tmp_path, figure):
    folder = tiny.save_model("qwen3", tmp_path / "model", spread=0.05, **DENSE | {"intermediate_size": 200})
    fp8 = "rollout={engine: sglang, quantization: fp8, samples_per_prompt: 8}"
    notices = await rigs.train(recipe(f"model.path={folder}", fp8, "actor.optimizer.lr=1e-3", "run.steps=14"))
    rewards, gaps = (
        rigs.column(tmp_path / "run", name) for name in ("critic/score/mean", "training/rollout_log_probs_diff_mean")
    )
    figure("first reward", rewards[0])
    figure("last three rewards", fmean(rewards[-3:]))
    figure("largest mean gap to the engine", max(gaps))
    assert rewards[0] < 0.3 and fmean(rewards[-3:]) > 0.6, rewards
    assert 1e-4 < max(gaps) < 0.05
    assert "rollout.quantization=fp8 leaves mlp unquantised" in notices
    assert "correction: truncate" in (tmp_path / "run/config.yaml").read_text()
    assert "quantization_config" not in json.loads((tmp_path / "run/hf/config.json").read_text())
