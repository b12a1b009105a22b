"""What every engine promises. Weights go from real learners into real engines, which must then agree with them."""

import asyncio
import contextlib
import os
import signal
from dataclasses import replace

import numpy as np
import psutil
import published
import pytest

from megarl.agents.single_turn import Episode, single_turn
from megarl.algorithms.algorithm import Algorithm
from megarl.config.parallel import EngineParallel
from megarl.config.schema import AlgorithmConfig
from megarl.errors import RunError
from megarl.learners.learner import Learner
from megarl.models.layout import slices
from megarl.rollout.engine import Engine
from megarl.trajectory import Prompt, Sampling
from megarl.weights.layouts.engines import ENGINE_LAYOUTS
from megarl.weights.sync.buckets import as_matrix

import reference
import rigs
import tiny
from probes import EngineProbe, LearnerProbe
from rigs import SAMPLING, TEMPERATURE

pytestmark = pytest.mark.slow

PROMPTS = [Prompt(np.array(tokens, np.int32)) for tokens in ([5, 17, 100, 64, 63, 3, 0, 51, 50], [70, 3, 64], [9])]


FSDP, LORA = {"backend": "fsdp"}, {"lora": {"rank": 4, "alpha": 128}}


def case(engine, model, tp, pp, devices, engine_tp, *marks, **config):
    marks = marks if engine == "transformers" else [*marks, getattr(pytest.mark, engine)]
    others = "-".join(f"{key}{size}" for key, size in pp.items()) if isinstance(pp, dict) else f"pp{pp}"
    sizes = "{}-ep{}-dp{}".format(*engine_tp) if isinstance(engine_tp, tuple) else engine_tp
    others += "-fsdp" * ("backend" in config) + "-lora" * ("lora" in config)
    name = f"{model}-tp{tp}-{others}-on-{devices}-to-{engine}-tp{sizes}"
    return pytest.param((engine, model, tp, pp, devices, engine_tp, config), id=name, marks=marks)


@pytest.fixture(
    scope="module",
    params=[
        case("transformers", "llama-biased", 2, 1, 4, 1),
        case("sglang", "qwen3", 1, {"pp": 2, "vpp": 2}, 2, 2),
        case("vllm", "qwen3", 1, 1, 2, 2, **FSDP, **LORA),
        case("transformers", "gpt2", 1, 1, 2, 1, pytest.mark.full, **FSDP),
        case("vllm", "llama-biased", 2, 2, 4, 4, pytest.mark.full),
        case("sglang", "qwen2", 4, 1, 4, 2, pytest.mark.full),
        case("sglang", "deepseek", 2, {"ep": 2}, 2, (2, 2, 2), pytest.mark.full),
        case("sglang", "llama", 1, 1, 2, 2, pytest.mark.full),
        case("sglang", "llama-biased", 2, 2, 4, 4, pytest.mark.full),  # more engine ranks than KV heads
        case("sglang", "mistral", 2, 1, 2, 1, pytest.mark.full),
    ],
)
async def rig(request, ray_cluster, model_folder):
    """The tests below share it, in order, and all but the last leave it serving complete weights."""
    async with serving(ray_cluster, model_folder, *request.param) as parts:
        yield parts


@contextlib.asynccontextmanager
async def serving(cluster, model_folder, engine, name, tp, pp, devices, engine_tp, config):
    spec = rigs.learner_spec(model_folder(name), tp, pp, offload=True, **config)
    async with rigs.parts_on(cluster, devices, spec, engine, engine_tp) as parts:
        with pytest.raises(RunError, match="missing or half written"):
            await generate(parts)
        await parts.hybrid_engine.publish()
        yield parts


async def generate(rig, seed=0, sampling=SAMPLING, samples=3):
    episodes = [Episode(p, group, i, sampling, (seed,)) for group, p in enumerate(PROMPTS) for i in range(samples)]
    replies = await asyncio.gather(*(single_turn(episode, rig.router) for episode in episodes), return_exceptions=True)
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


@pytest.mark.parametrize(
    "layout",
    [
        case("transformers", "deepseek", 1, {"ep": 2}, 2, 1),
        case("transformers", "mixtral", 1, {"cp": 2}, 2, 1),
        case("transformers", "qwen2", 2, 1, 2, 1, **LORA),
        case("transformers", "smollm3", 2, 1, 2, 1),
        case("transformers", "deepseek", 2, {"ep": 2}, 2, 1, lora=LORA["lora"] | {"experts": True}),
        case("sglang", "smollm3", 1, 2, 2, 2, pytest.mark.full),
        case("vllm", "smollm3", 2, 1, 2, 1, pytest.mark.full),
        case("transformers", "lfm2", 1, 1, 2, 1, **FSDP),
        case("transformers", "qwen3.5-moe-vl", 2, {"ep": 2}, 2, 1, **LORA),
        case("transformers", "gpt-oss-mxfp4", 1, {"ep": 2}, 2, 1),
        *(case("transformers", name, 2, 1, 2, 1, pytest.mark.full) for name in published.FAMILIES),
        case("sglang", "qwen3.5-moe-vl", 1, {"ep": 2}, 2, 2),
        *(case("sglang", name, 2, 1, 2, 2, pytest.mark.full) for name in published.FAMILIES),
        *(case("sglang", name, 1, 2, 2, (2, 2, 1), pytest.mark.full) for name in ("gpt-oss", "qwen3-next", "glm-moe")),
        case("sglang", "qwen3.5", 1, 1, 4, 4, pytest.mark.full, **FSDP, **LORA),  # more engine ranks than KV heads
        case("sglang", "qwen2.5-vl", 1, 1, 1, 1, pytest.mark.full),
        case("sglang", "llava-granite", 1, 1, 1, 1, pytest.mark.full, **FSDP),
        case("vllm", "mistral", 1, 1, 1, 1, pytest.mark.full),
        case("vllm", "smolvlm", 1, 1, 1, 1, pytest.mark.full),
        case("vllm", "glm-moe", 1, 1, 2, 1, pytest.mark.full, **FSDP),
        case("vllm", "gpt2", 1, 1, 1, 1, pytest.mark.full, **FSDP),
        case("vllm", "gemma3", 1, 1, 2, 2, pytest.mark.full, **FSDP),
        case("vllm", "qwen3-moe", 1, {"ep": 2}, 2, (2, 2, 1), pytest.mark.full),
        case("vllm", "mixtral", 2, 1, 2, 2, pytest.mark.full),
        case("vllm", "llama", 1, 1, 1, 1, pytest.mark.full),
        case("vllm", "qwen2-yarn", 1, 1, 1, 1, pytest.mark.full),
        case("sglang", "gpt2", 1, 1, 1, 1, pytest.mark.full, **FSDP, **LORA),
        case("sglang", "mixtral", 1, {"ep": 2}, 2, 2, pytest.mark.full),
        case("sglang", "qwen3-moe", 1, {"pp": 2}, 2, (2, 2, 1), pytest.mark.full),
        case("sglang", "deepseek-fp8", 2, {"ep": 2}, 2, (2, 2, 2), pytest.mark.full),
        case("sglang", "qwen3-moe", 2, {"ep": 2, "pp": 2}, 4, (4, 2, 2), pytest.mark.full),
        case("sglang", "deepseek-plain", 1, {"cp": 2}, 2, 2, pytest.mark.full),
        case("sglang", "qwen2-yarn", 1, 1, 1, 1, pytest.mark.full),
    ],
)
async def test_other_architectures_agree_before_and_after_an_update(ray_cluster, model_folder, figure, layout):
    """It stands before the tests of `rig`, which holds the same processes until the end of this file."""
    async with serving(ray_cluster, model_folder, *layout) as parts:
        await assert_agreement(parts, figure, 2, replace(SAMPLING, max_tokens=8))


@pytest.mark.sglang
@pytest.mark.parametrize(
    ("name", "sizes", "args"),
    [
        ("deepseek", (2, 2, 2), {"enable_dp_lm_head": True, "moe_dense_tp_size": 1}),
        pytest.param("qwen3-moe", (4, 4, 2), {"enable_dp_lm_head": True}, marks=pytest.mark.full),
        pytest.param("glm-moe", (2, 2, 1), {"moe_dense_tp_size": 1}, marks=pytest.mark.full),
        pytest.param("glm-lite", (2, 1, 1), {"moe_dense_tp_size": 1}, marks=pytest.mark.full),
    ],
)
async def test_sglangs_own_head_for_each_attention_group_and_whole_dense_mlps(
    ray_cluster, model_folder, tmp_path, figure, name, sizes, args
):
    divides_head = "enable_dp_lm_head" in args and sizes[0] > sizes[2]  # which needs a vocabulary without padding
    folder = tiny.save_model(name, tmp_path / name, vocab_size=128) if divides_head else model_folder(name)
    spec = rigs.learner_spec(folder, 2, {"ep": 2}, offload=True)
    async with rigs.parts_on(ray_cluster, sizes[0], spec, "sglang", sizes, **args) as parts:
        await parts.hybrid_engine.publish()
        await assert_agreement(parts, figure, 2, replace(SAMPLING, max_tokens=8))


@pytest.mark.parametrize(
    ("engine", "engine_tp"),
    [("transformers", 1), pytest.param("sglang", 2, marks=[pytest.mark.sglang, pytest.mark.full])],
)
async def test_relaying_to_three_replicas_gives_each_the_trainers_bits(ray_cluster, model_folder, engine, engine_tp):
    spec = rigs.learner_spec(model_folder("deepseek"), 2, {"ep": 2})
    async with rigs.parts_on(ray_cluster, 2, spec, engine, engine_tp, split=3 * engine_tp) as parts:
        hybrid = parts.hybrid_engine
        await hybrid.publish()
        async with rigs.training_step(hybrid):
            await rigs.grpo_update(parts.actor, tiny.awkward_batch(), lr=1e-2)
        trained = rigs.canonical(spec, *await (await rigs.probe(parts.actor.ranks)).call(LearnerProbe.weights))
        replicas = await (await rigs.probe(hybrid.engines, EngineProbe)).call(EngineProbe.weights)
    assert len(replicas) == 3 and hybrid.metrics["sync/bytes_moved"] == hybrid.metrics["sync/bytes_minimum"]
    assert hybrid.metrics["sync/calls"] == 2 * 2 + (2 + 3 * engine_tp) + 2 * 3  # offloading, sending, and the engines
    for ranks in replicas:
        for rank, parameters in enumerate(ranks):
            for piece in ENGINE_LAYOUTS[engine](spec.architecture, EngineParallel(engine_tp), rank).pieces:
                held = as_matrix(parameters[piece.parameter])[slices(piece.locate(piece.box))]
                assert held.equal(trained[piece.tensor][slices(piece.box)]), piece


async def test_the_loaded_model_is_served_and_generation_config_truncates_nothing(rig):
    model = reference.load(rig.actor.spec.model.path).requires_grad_(False)
    ranks = []
    for trajectory in await generate(rig):
        table = reference.distributions(model, trajectory.prompt.tokens, trajectory.response, TEMPERATURE).numpy()
        expected = table[np.arange(len(table)), trajectory.response]
        assert np.abs(trajectory.engine_log_probs - expected).max() < 1e-4
        ranks += list((table > expected[:, None]).sum(1))
    assert max(ranks) > 10  # the model's own settings say top_k=3


async def test_after_each_update_the_engine_agrees_with_the_trainer(rig, figure):
    await assert_agreement(rig, figure, 4, SAMPLING)


async def assert_agreement(rig, figure, steps, sampling):
    algorithm, hybrid = Algorithm(AlgorithmConfig(), SAMPLING.max_tokens), rig.hybrid_engine
    worst, previous = 0.0, None
    for step in range(steps):
        replaying = rig.actor.spec.architecture.expert_count > 0 and step % 2 == 1 and await library(rig) != "vllm"
        # The same prompts each time, so a stale prefix cache would show.
        batch = await generate(rig, sampling=replace(sampling, routes=replaying))
        assert {int(version) for t in batch for version in t.versions} == {hybrid.version}
        async with without_sleeping(hybrid) if step == 2 else rigs.training_step(hybrid):
            worst = max(worst, await largest_gap(rig.actor, batch))
            if previous:  # otherwise agreement would prove nothing
                assert await largest_gap(rig.actor, previous) > 0.05
            scored = algorithm.with_advantages([replace(t, reward=float(t.sample)) for t in batch])
            metrics = await rig.actor.train(algorithm.updates(scored, 1), algorithm.objective, 3e-3)
        assert metrics["training/rollout_log_probs_diff_max"] < 1e-4
        assert metrics.get("actor/overruled_route_ratio") == (0 if replaying else None)  # in fp32 both choose alike
        assert hybrid.metrics["sync/bytes_moved"] == hybrid.metrics["sync/bytes_minimum"]
        previous = batch
    assert worst < 1e-4
    assert await rigs.sync_rounds(hybrid) > 2
    figure("engine-trainer log-prob gap", worst)
    figure("bytes moved = minimum", hybrid.metrics["sync/bytes_moved"])


@contextlib.asynccontextmanager
async def without_sleeping(hybrid):
    """Sleep empties the prefix cache as a side effect, and would hide a publication that forgot to."""
    for part in ("weights", "optimizer"):
        await hybrid.actor.ranks.call(Learner.restore, part)
    yield
    await hybrid.publish()


async def largest_gap(actor, batch):
    found = await actor.outputs(tiny.samples(batch))
    return max(np.abs(ours - t.engine_log_probs).max() for t, ours in zip(batch, found, strict=True))


async def test_seeds_repeat_samples_and_differ_within_a_group(rig):
    first, other = await generate(rig, seed=1), await generate(rig, seed=2)
    for method in (Engine.release_kv_cache, Engine.wake):  # which must leave the weights as they are
        await rig.hybrid_engine.engines.call(method)
    fewer = await generate(rig, seed=1, samples=1)
    assert len({t.response.tobytes() for t in first + other}) == len(first + other)
    assert [t.response.tolist() for t in fewer] == [t.response.tolist() for t in first if t.sample == 0]
    # Alone, it goes to the first replica; among the others it went to the second, if there is one.
    alone = await single_turn(Episode(PROMPTS[1], 1, 0, SAMPLING, (1,)), rig.router)
    assert alone.response.tolist() == fewer[1].response.tolist()


async def test_a_stop_token_ends_an_answer_and_belongs_to_it(rig):
    stops = (tiny.EOS, *range(10, 25))
    stopped = await generate(rig, sampling=Sampling(1.0, 12, stops), samples=6)
    endless = await generate(rig, sampling=Sampling(1.0, 12, ()), samples=6)
    assert {t.finish for t in stopped} == {"stop", "length"}
    for short, long in zip(stopped, endless, strict=True):
        assert (len(long.response), long.finish) == (12, "length")
        end = next((i + 1 for i, token in enumerate(long.response) if token in stops), None)
        assert (short.response.tolist(), short.finish) == (long.response[:end].tolist(), "stop" if end else "length")


async def test_after_a_sync_that_the_senders_give_up_or_a_refused_flush_nothing_is_served(rig):
    hybrid = rig.hybrid_engine
    with pytest.raises(RunError, match="weights must be restored"):
        await hybrid.publish()
    await hybrid.reclaim("weights")
    await hybrid.engines.call(Engine.wake)
    with pytest.raises(RunError, match="missing or half written"):
        await generate(rig)
    if has_own_processes(rig):
        await (await rigs.probe(hybrid.engines, EngineProbe)).workers[0].call(EngineProbe.refuse_next_flush)
        with pytest.raises(RunError, match="the cache was not flushed"):
            await hybrid.publish()
        await hybrid.engines.call(Engine.wake)
        with pytest.raises(RunError, match="missing or half written"):
            await generate(rig)
    await hybrid.publish()
    assert await generate(rig)


async def library(rig):
    return (await (await rigs.probe(rig.hybrid_engine.engines, EngineProbe)).call(EngineProbe.library))[0]


def has_own_processes(rig):
    return not set(rig.hybrid_engine.engines.processes) & set(rig.actor.world.processes)


async def test_nothing_listens_or_connects_beyond_loopback(rig):
    await generate(rig)
    sockets = [s for process in psutil.Process().children(recursive=True) for s in connections(process)]
    assert any(s.status == "LISTEN" for s in sockets)
    addresses = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    assert addresses <= {"127.0.0.1", "::1"}


def connections(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


async def test_the_trainer_gets_its_devices_back_from_a_replica_with_a_killed_process(rig):
    hybrid = rig.hybrid_engine
    replicas = len(hybrid.engines.workers)
    if has_own_processes(rig):  # an embedded engine has none to lose
        pids = (await (await rigs.probe(hybrid.engines, EngineProbe)).call(EngineProbe.child_pids))[0]
        os.kill(pids[0], signal.SIGKILL)
    await hybrid.reclaim("weights", "optimizer")
    await rig.actor.ranks.call(Learner.require, "weights", "optimizer")
    if has_own_processes(rig):
        assert len(hybrid.engines.workers) == replicas - 1 and not any(map(rigs.is_running, pids))
    with pytest.raises(RunError, match=r"publish (them|the weights) first"):
        await generate(rig)
