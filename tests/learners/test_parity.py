"""Real Megatron-Core on real Ray, against plain transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megarl.algorithms.algorithm import Algorithm
from megarl.config.cluster import ClusterConfig
from megarl.config.schema import AlgorithmConfig
from megarl.data.rows import Row
from megarl.data.tokenizer import Tokenizer
from megarl.trainer.export import export_actor

import reference
import rigs
import tiny
from probes import LearnerProbe
from rigs import SAMPLING, TEMPERATURE

pytestmark = pytest.mark.slow

ADAM = {"lr": 1e-3, "weight_decay": 0.5, "betas": (0.8, 0.9), "eps": 1e-5}
VARIANTS = [  # the longest trajectory has 39 rows
    (40, AlgorithmConfig()),
    (64, AlgorithmConfig(loss_aggregation="sequence", entropy_coef=0.01)),
    (8192, AlgorithmConfig(loss_aggregation="constant")),
]


def case(model, tp, pp, dp, recompute="none", marks=()):
    pipeline = "-".join(f"{key}{size}" for key, size in pp.items()) if isinstance(pp, dict) else f"pp{pp}"
    return pytest.param(model, tp, pp, dp, recompute, id=f"{model}-tp{tp}-{pipeline}-dp{dp}-{recompute}", marks=marks)


CASES = [
    case("mistral", 1, 1, 1, marks=pytest.mark.full),
    case("qwen2", 2, 1, 1, "selective"),
    case("llama", 1, 2, 1),
    case("mistral", 1, 1, 2),
    case("qwen3", 2, 2, 2, "full", pytest.mark.full),
    case("qwen3", 4, 1, 1),  # more ranks than KV heads
    case("llama-biased", 2, 2, 1),
    case("llama", 1, 4, 1, marks=pytest.mark.full),
    case("qwen3", 2, {"pp": 2, "vpp": 2}, 2, "full"),
    case("llama", 1, 3, 1),  # 1, 2 and 1 layers
    case("qwen2", 1, {"pp": 2, "first_layers": 3}, 1),
    case("qwen2-yarn", 2, {"cp": 2}, 2, "selective"),
    case("llama", 1, {"cp": 3, "pp": 2}, 1, "full"),
    case("smollm3", 2, {"pp": 2, "first_layers": 3}, 1, "full"),
    case("smollm3", 1, {"cp": 2, "pp": 4}, 1, marks=pytest.mark.full),  # two stages have no RoPE
    case("deepseek-plain", 2, 1, 1, "selective"),  # both ranks hold every expert
    case("deepseek", 2, {"cp": 2, "ep": 4, "pp": 2, "vpp": 2}, 1, "full"),
    *(
        case(model, *layout, marks=() if index % 3 == turn else pytest.mark.full)  # each layout once by default
        for turn, model in enumerate(("deepseek", "qwen3-moe", "mixtral"))
        for index, layout in enumerate(
            [
                (1, {"ep": 2}, 2),
                (1, {"cp": 2}, 1),
                (1, {"pp": 2, "vpp": 2}, 1),
                (1, {"pp": 2, "first_layers": 1}, 1),
                (2, {"ep": 2, "pp": 2}, 1),
            ]
        )
    ),
]
WIDE = [
    case(model, *layout, recompute, pytest.mark.full)
    for model in tiny.MODELS
    for *layout, recompute in [(2, 1, 1, "full"), (1, 2, 1, "selective"), (1, 1, 2, "full"), (2, 2, 2, "none")]
] + [case("qwen2", *layout, marks=pytest.mark.full) for layout in [(4, 2, 1), (8, 1, 1), (1, 4, 2)]]


async def train(actor, batch, config=VARIANTS[0][1], updates=1, lr=ADAM["lr"]):
    algorithm = Algorithm(config, SAMPLING.max_tokens)
    return await actor.train(algorithm.updates(algorithm.with_advantages(batch), updates), algorithm.objective, lr)


@pytest.mark.parametrize(("name", "tp", "pp", "dp", "recompute"), CASES + WIDE)
async def test_gradient_equals_transformers_at_any_cap(ray_cluster, model_folder, name, tp, pp, dp, recompute, figure):
    batch, worst = tiny.awkward_batch(), 0.0
    for cap, config in VARIANTS:
        model = reference.load(model_folder(name))
        reference.grpo_loss(model, batch, TEMPERATURE, config, SAMPLING.max_tokens).backward()
        expected = reference.gradients(model)
        spec = rigs.learner_spec(
            model_folder(name),
            tp,
            pp,
            max_tokens_per_microbatch=cap,
            recompute=recompute,
            grad_bucket_mib=0.02 if cap == 64 else None,
            optimizer={"max_grad_norm": None},
        )
        async with rigs.actor_on(ray_cluster, spec.config.parallel.copy_size * dp, spec) as actor:
            metrics = await train(actor, batch, config)
            worst, tensor = max((worst, ""), await rigs.gradient_error(actor, expected))
        assert worst < 1e-4, (cap, tensor)
        norm = torch.nn.utils.get_total_norm(expected.values()).item()
        assert metrics["actor/grad_norm"] == pytest.approx(norm, rel=1e-5)
    figure("relative gradient error", worst)


@pytest.mark.parametrize(
    ("name", "tp", "pp", "devices", "on_host"),
    [
        pytest.param("qwen3", 2, 2, 8, False, marks=pytest.mark.full),
        ("qwen2", 2, 1, 4, True),
        ("llama", 1, {"pp": 2, "vpp": 2}, 4, False),
        pytest.param("llama", 1, 4, 4, False, marks=pytest.mark.full),
        ("deepseek", 1, {"pp": 2, "first_layers": 1, "ep": 2}, 4, False),  # the first stage has no experts
        ("mixtral", 1, {"ep": 2}, 4, True),
    ],
)
async def test_two_steps_of_two_updates_equal_adamw_and_export_whole(
    ray_cluster, model_folder, tmp_path, name, tp, pp, devices, on_host
):
    config = AlgorithmConfig(clip_low=0.05, clip_high=0.1)
    options = {"adam_on_host": on_host, "grad_bucket_mib": 0.02}  # a layer has several, reduced and gathered in turn
    spec = rigs.learner_spec(model_folder(name), tp, pp, optimizer=ADAM | {"max_grad_norm": 0.3}, **options)
    model = reference.load(model_folder(name))
    optimizer = reference.adamw(model, spec.config.optimizer)
    async with rigs.actor_on(ray_cluster, devices, spec) as actor:
        for seed, lr in enumerate([1e-3, 3e-3]):
            batch = tiny.awkward_batch(seed)
            old = {t: reference.log_probs_and_entropy(model, t, TEMPERATURE)[0].detach() for t in batch}
            for group in optimizer.param_groups:
                group["lr"] = lr
            for share in ([t for t in batch if t.group < 4], [t for t in batch if t.group >= 4]):
                optimizer.zero_grad()
                reference.grpo_loss(model, share, TEMPERATURE, config, SAMPLING.max_tokens, old).backward()
                assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3
                optimizer.step()
            metrics = await train(actor, batch, config, updates=2, lr=lr)
            assert metrics["actor/pg_clipfrac"] > 0
        found = await (await rigs.probe(actor.ranks)).call(LearnerProbe.weights)
        cluster = ClusterConfig(devices_per_node=devices, bucket_mib=0.02)
        await export_actor(actor, cluster, tmp_path / "hf", file_bytes=50_000)

    # Adam moves a weight by about lr in each update, so this is under 1% of the distance covered.
    assert max(rigs.largest_errors(spec, found, reference.weights(model)).values()) < 2e-5
    exported = reference.weights(reference.load(tmp_path / "hf"))
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) > devices
    assert max(rigs.largest_errors(spec, found, exported).values()) == 0  # both copies of a tied head too
    assert len(exported["model.embed_tokens.weight"]) == tiny.VOCAB


@pytest.mark.parametrize(
    ("name", "family", "cp"),
    [
        ("gspo", "qwen2", 1),
        ("cispo", "qwen2", 1),
        *(("gspo", family, 2) for family in ("qwen3-moe", "mixtral", "deepseek")),
    ],
)
async def test_losses_over_whole_sequences_survive_a_split_batch(ray_cluster, model_folder, name, family, cp, figure):
    config = AlgorithmConfig(name=name, clip_low=0.1, clip_high=0.1, correction="truncate", correction_level="sequence")
    model, random, batch, losses = reference.load(model_folder(family)), np.random.default_rng(0), [], []
    scored = tiny.awkward_batch()
    for t in (t for t in scored if t.reward is not None and t.sampled_count):
        ours = reference.log_probs_and_entropy(model, t, TEMPERATURE)[0]
        old, engine = ours.detach() + torch.tensor(random.normal(0, 0.3, (2, len(ours)))).float()
        gain, weight = reference.advantage(t, scored), (old - engine).sum().exp().clamp(max=2)
        if name == "gspo":
            ratio = (ours - old).mean().exp()
            losses.append(-weight * torch.minimum(ratio * gain, ratio.clamp(0.9, 1.1) * gain)[None])
        else:
            losses.append(-weight * (ours - old).exp().clamp(0.9, 1.1).detach() * gain * ours)
        batch.append(replace(t, old_log_probs=old.numpy(), engine_log_probs=engine.numpy()))
    torch.cat(losses).mean().backward()
    expected = reference.gradients(model)
    spec = rigs.learner_spec(
        model_folder(family), 1, {"cp": cp}, max_tokens_per_microbatch=45, optimizer={"max_grad_norm": None}
    )
    async with rigs.actor_on(ray_cluster, 2, spec) as actor:
        metrics = await train(actor, batch + [t for t in scored if not t.sampled_count], config)
        error, _ = await rigs.gradient_error(actor, expected)
    figure("relative gradient error", error)
    assert 0 < metrics["actor/pg_clipfrac"] < 1
    assert error < 1e-4


async def test_bf16_keeps_the_loaded_weights_and_accumulates_in_fp32(ray_cluster, model_folder):
    spec = rigs.learner_spec(model_folder("qwen2"), 2, 2, "bfloat16", optimizer={"max_grad_norm": None})
    model, batch = reference.load(model_folder("qwen2")), tiny.awkward_batch()
    reference.grpo_loss(model, batch, TEMPERATURE, AlgorithmConfig(), SAMPLING.max_tokens).backward()
    async with rigs.actor_on(ray_cluster, 8, spec) as actor:
        probe = await rigs.probe(actor.ranks)
        metrics = await train(actor, batch, lr=0.0)
        assert set(await probe.call(LearnerProbe.dtypes)) == {("torch.bfloat16", "torch.float32")}
        found = await probe.call(LearnerProbe.weights)
    assert max(rigs.largest_errors(spec, found, reference.weights(model)).values()) == 0
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert metrics["actor/grad_norm"] == pytest.approx(norm, rel=0.05)


@pytest.mark.parametrize(("tp", "pp"), [(1, 2), pytest.param(3, 1, marks=pytest.mark.full)])
async def test_real_smollm2_log_probs_equal_transformers(ray_cluster, tp, pp, figure):
    spec = rigs.learner_spec(tiny.SMOLLM, tp, pp)
    tokenizer = Tokenizer(spec.model.path, {})
    texts = ["What is 4 + 9?", "The sum of 4 and 9 is 13.", "Thirteen, I think"]
    prompt, *answers = tokenizer.prompts([Row("", text, "", None, {}) for text in texts])
    batch = [tiny.trajectory(prompt, answer.tokens[-16:], sample=i) for i, answer in enumerate(answers)]
    async with rigs.actor_on(ray_cluster, tp * pp, spec) as actor:
        found = await actor.outputs(tiny.samples(batch))
    model = reference.load(tiny.SMOLLM).requires_grad_(False)
    gap = max(
        np.abs(ours - reference.log_probs_and_entropy(model, t, TEMPERATURE)[0].numpy()).max()
        for t, ours in zip(batch, found, strict=True)
    )
    figure("log-prob difference", gap)
    assert gap < 1e-4
