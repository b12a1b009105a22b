"""What every learner promises, on real Megatron-Core and FSDP2, against plain transformers and PEFT."""

import contextlib
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from megarl.algorithms.algorithm import Algorithm
from megarl.config.cluster import ClusterConfig
from megarl.config.schema import AlgorithmConfig, LearnerConfig
from megarl.errors import RunError
from megarl.learners.learner import Learner
from megarl.learners.state_files import StateFiles
from megarl.trainer.export import export_actor

import reference
import rigs
import tiny
from probes import LearnerProbe, NanObjective
from rigs import SAMPLING, TEMPERATURE

pytestmark = pytest.mark.slow

ADAM = {"lr": 1e-3, "weight_decay": 0.5, "betas": (0.8, 0.9), "eps": 1e-5, "max_grad_norm": None}
FSDP, LORA = {"backend": "fsdp"}, {"lora": {"rank": 3, "alpha": 5}}
PLAIN = AlgorithmConfig()


class Kind(NamedTuple):
    model: str
    devices: int
    config: dict


LEARNERS = {
    "megatron": Kind("qwen3", 4, {"parallel": {"tp": 2, "pp": 2}}),
    "fsdp": Kind("qwen3", 2, FSDP),
    "megatron-lora": Kind("qwen2", 2, LORA | {"parallel": {"tp": 2}}),
    "fsdp-lora": Kind("gpt2", 2, FSDP | LORA),
}
VARIANTS = {
    "fsdp-hybrid-recompute": Kind("llama-biased", 4, FSDP | {"fsdp_size": 2, "recompute": "full"}),
    "fsdp-unused-weights": Kind("rwkv", 2, FSDP),  # a rank's dummy micro-batch does not reach them all
    "fsdp-generic-experts": Kind("dots-moe", 2, FSDP | {"adam_on_host": True}),
    "fsdp-unpacked": Kind("gemma2", 2, FSDP),
    "lora-pp2-vpp2-dp2-recompute": Kind("llama", 4, LORA | {"parallel": {"pp": 2, "vpp": 2}, "recompute": "full"}),
    "lora-tp4-some-targets": Kind(
        "qwen3", 4, {"lora": {"rank": 2, "targets": ["v_proj", "up_proj", "down_proj"]}, "parallel": {"tp": 4}}
    ),
    "lora-latent-tp2-cp2-ep2": Kind("deepseek", 4, LORA | {"parallel": {"tp": 2, "cp": 2, "ep": 2}}),
}
WIDE = {
    **{f"fsdp-{name}": Kind(name, 3, FSDP) for name in tiny.MODELS | tiny.GENERIC},
    "fsdp-uneven-experts": Kind("deepseek", 5, FSDP),
    "lora-whole-sequences": Kind(
        "qwen2", 2, LEARNERS["megatron-lora"].config | {"megatron_args": {"sequence_parallel": False}}
    ),
    "fsdp-lora-recompute": Kind("qwen3-moe", 4, FSDP | LORA | {"recompute": "full", "fsdp_size": 2}),
}


def each(kinds, *marks):
    return [pytest.param(kind, id=name, marks=marks) for name, kind in kinds.items()]


every_learner = pytest.mark.parametrize("kind", each(LEARNERS))
every_variant = pytest.mark.parametrize("kind", each(LEARNERS | VARIANTS) + each(WIDE, pytest.mark.full))


@pytest.fixture
def start(ray_cluster, model_folder):
    """Gives the learner, and the model that it must equal."""

    @contextlib.asynccontextmanager
    async def started(kind, dtype="float32", resuming=False, **changes):
        config = LearnerConfig(**{"optimizer": ADAM} | kind.config | changes)
        spec = replace(rigs.learner_spec(model_folder(kind.model), dtype=dtype), config=config, resuming=resuming)
        model = reference.load(model_folder(kind.model))
        async with rigs.actor_on(ray_cluster, kind.devices, spec) as actor:
            if config.lora:
                model = reference.with_lora(model, config.lora)
                await (await rigs.probe(actor.ranks)).call(LearnerProbe.set_adapter, reference.factors(model))
            yield actor, model

    return started


async def train(actor, batch, config=PLAIN, lr=ADAM["lr"], objective=None):
    algorithm = Algorithm(config, SAMPLING.max_tokens)
    return await actor.train(
        algorithm.updates(algorithm.with_advantages(batch), 1), objective or algorithm.objective, lr
    )


async def trained_weights(actor):
    return await (await rigs.probe(actor.ranks)).call(LearnerProbe.trained_weights)


async def weight_error(actor, expected):
    found = await trained_weights(actor)
    return max(rigs.largest_errors(actor.spec, found, expected, actor.spec.config.lora is not None).values())


def log_probs(model, batch):
    return np.concatenate([reference.log_probs_and_entropy(model, t, TEMPERATURE)[0].detach() for t in batch])


@every_variant
async def test_the_gradient_the_update_and_the_export_are_plain_pytorchs(start, kind, tmp_path, figure):
    config, optimizer = AlgorithmConfig(entropy_coef=0.01), ADAM | {"max_grad_norm": 0.01}
    async with start(kind, max_tokens_per_microbatch=48, optimizer=optimizer) as (actor, model):
        adam, worst = reference.adamw(model, actor.spec.config.optimizer), 0.0
        for batch in map(tiny.awkward_batch, range(2)):
            adam.zero_grad()
            reference.grpo_loss(model, batch, TEMPERATURE, config, SAMPLING.max_tokens).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()
            assert 0.01 < (await train(actor, batch, config))["actor/grad_norm"] == pytest.approx(norm, rel=1e-4)
            error, tensor = await rigs.gradient_error(actor, reference.gradients(model))
            worst = max(worst, error)
            assert error < 1e-4, tensor
            adam.step()
        assert await weight_error(actor, reference.weights(model)) < 2e-5  # 1% of the distance covered
        ours = np.concatenate(await actor.outputs(tiny.samples(batch)))
        await export_actor(actor, ClusterConfig(bucket_mib=0.02), tmp_path / "hf", file_bytes=100_000)
    figure("relative gradient error", worst)
    assert ours == pytest.approx(log_probs(reference.load(tmp_path / "hf"), batch), abs=1e-4)
    assert rigs.stored_tensors(tmp_path / "hf").keys() == rigs.stored_tensors(actor.spec.model.path).keys()
    if actor.spec.config.lora:
        import peft

        adapted = peft.PeftModel.from_pretrained(reference.load(actor.spec.model.path), tmp_path / "hf/adapter")
        figure(
            "log-probs against PEFT's, from the exported adapter", gap := abs(ours - log_probs(adapted, batch)).max()
        )
        assert gap < 1e-4


@pytest.mark.parametrize("backend", ["megatron", "fsdp"])
async def test_the_norm_of_a_large_gradient_loses_no_small_elements(ray_cluster, tmp_path, backend):
    tiny.save_model("llama", tmp_path, vocab_size=300_000)
    elements = sum(weight.numel() for weight in reference.load(tmp_path).parameters())
    async with rigs.actor_on(ray_cluster, 1, rigs.learner_spec(tmp_path, backend=backend)) as actor:
        await train(actor, tiny.awkward_batch()[:4])
        norms = await (await rigs.probe(actor.ranks)).call(LearnerProbe.norm_of_constant_gradient, 0.1)
    assert norms == [pytest.approx(0.1 * math.sqrt(elements), rel=1e-4)]


@pytest.mark.parametrize("kind", each({name: kind for name, kind in LEARNERS.items() if "lora" in name}))
async def test_without_its_adapter_it_is_the_base_model(start, kind):
    async with start(kind) as (actor, _):
        await train(actor, batch := tiny.awkward_batch(), lr=0.1)
        base, adapted = [np.concatenate(await actor.outputs(tiny.samples(batch), adapted=on)) for on in (False, True)]
    assert base == pytest.approx(log_probs(reference.load(actor.spec.model.path), batch), abs=1e-4)
    assert abs(base - adapted).max() > 0.1


@every_learner
async def test_an_episodes_segments_train_as_separate_sequences_with_one_advantage(start, kind):
    prompt = [5, 6, 7]
    sequences = [([8, 9, 10, 11], [1, 0, 0, 1]), ([*prompt, 12, 13, 14], [0, 0, 0, 0, 1, 1]), ([20, 21, 22], [0, 0, 1])]
    response, sampled = ([item for part in column for item in part] for column in zip(*sequences, strict=True))
    episode = tiny.trajectory(prompt, response, 0, 0, sampled, restarts=(4, 10), reward=1.0)
    other = tiny.trajectory(prompt, [30, 31], 0, 1, reward=0.0)
    alone = [tiny.trajectory(prompt, [8, 9, 10, 11], sampled=[1, 0, 0, 1]), tiny.trajectory([*prompt, 12], [13, 14])]
    alone += [tiny.trajectory([20, 21], [22]), other]
    async with start(kind, max_tokens_per_microbatch=8) as (actor, model):
        *segments, others = (reference.log_probs_and_entropy(model, t, TEMPERATURE)[0] for t in alone)
        (-reference.advantage(episode, [episode, other]) * (torch.cat(segments).sum() - others.sum()) / 7).backward()
        assert (await actor.outputs(tiny.samples([episode])))[0] == pytest.approx(
            torch.cat(segments).detach().numpy(), abs=1e-5
        )
        await train(actor, [episode, other])
        assert await rigs.gradient_error(actor, reference.gradients(model)) < (1e-4,)


@every_learner
async def test_a_non_finite_gradient_changes_nothing_and_an_empty_one_still_decays(start, kind):
    async with start(kind) as (actor, model):
        metrics = await train(actor, tiny.awkward_batch(), objective=NanObjective())
        assert metrics["actor/skipped_updates"] == 1 and not math.isfinite(metrics["actor/grad_norm"])
        assert await weight_error(actor, reference.weights(model)) == 0
        metrics = await train(actor, [tiny.trajectory([5, 6], [], sample=i, reward=float(i)) for i in range(2)])
        assert (metrics["actor/grad_norm"], metrics["actor/trained_tokens"], metrics["actor/skipped_updates"]) == (
            0,
            0,
            0,
        )
        decayed = {key: p * (1 - 1e-3 * 0.5) if p.ndim > 1 else p for key, p in reference.weights(model).items()}
        assert await weight_error(actor, decayed) < 1e-7


@pytest.mark.parametrize(
    ("kind", "dtype", "offload"),
    [
        *(pytest.param(kind, "bfloat16", True, id=name) for name, kind in LEARNERS.items()),
        (Kind("deepseek", 2, {"parallel": {"ep": 2}}), "float32", True),
        (Kind("deepseek", 2, {"parallel": {"ep": 2}}), "bfloat16", ["weights", "optimizer"]),
        (LEARNERS["fsdp"], "float32", ["gradients"]),
        *(
            pytest.param(Kind("deepseek", 2, {"parallel": {"ep": 2}}), "bfloat16", offload, marks=pytest.mark.full)
            for offload in (True, ["gradients"])
        ),
    ],
)
async def test_offload_frees_the_storage_that_it_names_and_changes_no_result(start, kind, dtype, offload):
    leaving, weights, addresses = ["weights", "gradients", "optimizer"] if offload is True else offload, [], []
    for setting in (False, offload):
        async with start(kind, dtype, offload=setting) as (actor, model):
            probe = await rigs.probe(actor.ranks)
            norms = []
            for seed in range(2):
                norms.append((await train(actor, tiny.awkward_batch(seed)))["actor/grad_norm"])
                if setting:
                    resident = await probe.call(LearnerProbe.storage_bytes)
                    assert all(resident[0].values())
                    for part in ("optimizer", "weights"):
                        await actor.ranks.call(Learner.offload, part)
                    assert (await probe.call(LearnerProbe.storage_bytes))[0] == resident[0] | dict.fromkeys(leaving, 0)
                    addresses.append(await probe.call(LearnerProbe.host_addresses))
                    for part in ("weights", "optimizer") if "weights" in leaving else ("optimizer",):
                        with pytest.raises(RunError, match=f"{part} must be restored"):
                            await train(actor, tiny.awkward_batch())
                        await actor.ranks.call(Learner.restore, part)
                    assert await probe.call(LearnerProbe.storage_bytes) == resident
            weights.append(await trained_weights(actor))
    np.testing.assert_equal(*weights)
    assert addresses[0] == addresses[1]
    reference.grpo_loss(model, tiny.awkward_batch(), TEMPERATURE, PLAIN, SAMPLING.max_tokens).backward()
    exact = torch.nn.utils.get_total_norm(reference.gradients(model).values()).item()
    assert norms[0] == pytest.approx(exact, rel=0.05 if kind.model != "deepseek" else 0.5)  # rounding moves routes


@pytest.mark.parametrize(
    ("kind", "others"),
    [
        pytest.param(LEARNERS["fsdp"], [Kind("qwen3", 3, FSDP), Kind("qwen3", 2, {"parallel": {"tp": 2}})], id="fsdp"),
        pytest.param(LEARNERS["megatron"], [Kind("qwen3", 4, FSDP | {"fsdp_size": 2})], id="megatron"),
        pytest.param(
            Kind("dots-moe", 4, FSDP | {"fsdp_size": 2}),
            [Kind("dots-moe", 1, FSDP)],
            id="fsdp-generic",
            marks=pytest.mark.full,
        ),
        pytest.param(LEARNERS["fsdp-lora"], [Kind("gpt2", 1, FSDP | LORA)], id="fsdp-lora", marks=pytest.mark.full),
        pytest.param(
            LEARNERS["megatron-lora"],
            [Kind("qwen2", 2, LORA | {"parallel": {"pp": 2}}), Kind("qwen2", 2, FSDP | LORA)],
            id="megatron-lora",
        ),
    ],
)
async def test_a_checkpoint_resumes_exactly_and_on_other_ranks_and_back_ends(start, kind, others, tmp_path, figure):
    batches = list(map(tiny.awkward_batch, range(3)))
    async with start(kind) as (actor, model):
        for batch in batches[:2]:
            await train(actor, batch)
        updates, _ = await rigs.save(actor, tmp_path / "actor", while_writing=train(actor, batches[2]))
        unbroken = await trained_weights(actor)
    adam = reference.adamw(model, actor.spec.config.optimizer)
    for batch in batches:
        adam.zero_grad()
        reference.grpo_loss(model, batch, TEMPERATURE, PLAIN, SAMPLING.max_tokens).backward()
        adam.step()
    for resumed in (kind, *others):
        async with start(resumed, resuming=True) as (actor, _):
            await (await rigs.state_files(actor)).call(StateFiles.load, tmp_path / "actor", updates)
            await train(actor, batches[2])
            if resumed is kind:
                np.testing.assert_equal(await trained_weights(actor), unbroken)
            error = await weight_error(actor, reference.weights(model))
        figure(f"weights after resuming on {resumed.devices} of {actor.spec.config.backend}", error)
        assert error < 3e-5


async def test_fsdp_gives_megatrons_gradient(start, figure):
    found = {}
    for kind in (Kind("qwen3", 1, {}), LEARNERS["fsdp"]):
        async with start(kind) as (actor, _):
            await train(actor, tiny.awkward_batch())
            if not found:
                [rank_gradients] = await (await rigs.probe(actor.ranks)).call(LearnerProbe.gradients)
                found = rigs.canonical(actor.spec, rank_gradients)
            error, _ = await rigs.gradient_error(actor, found)
    figure("relative difference", error)
    assert error < 1e-5
