"""What each real engine shows of itself, when it is started under a TMPDIR as long as a Slurm site's."""

import asyncio
import os
import re
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from megarl.cluster.workers import WorkerGroup
from megarl.config.engines import CAPABILITIES
from megarl.config.parallel import EngineParallel
from megarl.errors import RunError
from megarl.planner.memory import cache_per_token, engine_weights
from megarl.rollout.engine import Engine
from megarl.rollout.requests import Request
from megarl.trajectory import Sampling

import rigs

pytestmark = pytest.mark.slow

SGLANG = pytest.param("sglang", marks=[pytest.mark.sglang, pytest.mark.full])
VLLM = pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.full])
REQUEST = Request(np.arange(3, 8, dtype=np.int32), Sampling(1.0, 110, ()), seed=0, group=0)
# In the library's processes, a file stands in for the driver's count of free GPU memory.
SITECUSTOMIZE = """
import pathlib
from megarl.rollout import room
room.free_gpu_bytes = lambda device: int(pathlib.Path(__file__).with_name("free").read_text())
"""


async def run_in(process, function, *args):
    """A nested function, which travels by value. An engine among the arguments arrives as itself."""

    class Caller:
        def call(self, *args):
            return function(*args)

    (caller,) = (await WorkerGroup.create("caller", [process], Caller, [()])).workers
    return await caller.call(Caller.call, *args)


@pytest.fixture(scope="module")
async def running(request, ray_cluster, model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (folder / "free").write_text(str(1 << 40))
    (long := folder / ("t" * 150)).mkdir()

    def set_environment():
        os.environ.update(TMPDIR=str(long), PYTHONPATH=os.pathsep.join([str(folder), os.environ["PYTHONPATH"]]))
        tempfile.tempdir = None

    cluster = ray_cluster
    if request.param != "transformers":
        process = ray_cluster.process_on([0])
        await run_in(process, set_environment)
        cluster = SimpleNamespace(processes=ray_cluster.processes, process_on=lambda _: process, end=ray_cluster.end)
    async with rigs.parts_on(cluster, 1, rigs.learner_spec(model_folder("llama")), request.param) as parts:
        await parts.hybrid_engine.publish()
        yield parts, parts.hybrid_engine.engines.workers[0], folder / "free"


@pytest.mark.parametrize("running", ["transformers", SGLANG, VLLM], indirect=True)
async def test_it_shows_progress_before_any_call_has_ended_and_none_when_idle(running):
    async def watch(engine):
        answering, seen = asyncio.ensure_future(engine.generate(REQUEST)), set()
        while not answering.done():
            seen.add(engine.progress())
            await asyncio.sleep(0)
        return seen, answering.result()

    _, engine, _ = running
    seen, completion = await run_in(engine.process, watch, engine)
    assert len(completion.tokens) == 110 and len(seen) > 2
    idle = await engine.call(Engine.progress)
    await asyncio.sleep(0.2)
    assert await engine.call(Engine.progress) == idle


@pytest.mark.parametrize("running", ["transformers", SGLANG, VLLM], indirect=True)
async def test_one_request_can_be_aborted_and_its_neighbour_goes_on(running):
    async def abort_one(engine):
        engine.submit("test", {0: REQUEST, 1: replace(REQUEST, seed=1)})
        await asyncio.sleep(0.01)
        engine.abort("test", [1])
        return await engine.collect("test"), await engine.collect("test")

    _, engine, _ = running
    first, second = await run_in(engine.process, abort_one, engine)
    # Both would end at the same pass. The aborted one has left the library while the other still runs.
    assert first == {1: None} and len(second[0].tokens) == 110


@pytest.mark.parametrize("running", [SGLANG, VLLM], indirect=True)
async def test_a_groups_prompt_is_prefilled_once(running):
    def count_prefills(engine):
        """The library's own counts of each request's prompt tokens, less those that it found cached."""
        engine.prefilled = []
        if hasattr(engine, "_llm"):
            generate = engine._llm.generate

            async def counting(*args):
                async for reply in generate(*args):
                    engine.prefilled.append(len(reply.prompt_token_ids) - reply.num_cached_tokens)
                    yield reply

            engine._llm.generate = counting
        else:
            generate = engine._manager.generate_request

            async def counting(asking, connection):
                async for reply in generate(asking, connection):
                    engine.prefilled.append(reply["meta_info"]["prompt_tokens"] - reply["meta_info"]["cached_tokens"])
                    yield reply

            engine._manager.generate_request = counting

    parts, engine, _ = running
    await run_in(engine.process, count_prefills, engine)
    prompts = np.random.default_rng(0).integers(100, size=(4, 97), dtype=np.int32)  # vLLM caches blocks of 16
    group = (Request(prompt, Sampling(1.0, 3, ()), seed, g) for g, prompt in enumerate(prompts) for seed in range(8))
    await asyncio.gather(*map(parts.router.generate, group))
    prefilled = await run_in(engine.process, lambda engine: engine.prefilled, engine)
    assert 4 * 96 <= sum(prefilled) <= 4 * (96 + 8)  # each answer computes the last token itself


@pytest.mark.parametrize("running", [SGLANG, VLLM], indirect=True)
async def test_a_wake_without_room_is_refused_and_the_engine_survives_it(running, request):
    parts, _, free = running
    hybrid, name = parts.hybrid_engine, request.node.callspec.params["running"]
    sizes = hybrid.actor.spec.architecture, CAPABILITIES[name], EngineParallel(1)

    async def needed_mib(what):
        with pytest.raises(RunError, match=f"MiB for its {what}, .* Lower rollout.memory_fraction") as refusal:
            await hybrid.publish()
        return float(re.search(r"it needs ([\d.]+) MiB", str(refusal.value))[1])

    await hybrid.engines.call(Engine.sleep)
    free.write_text("0")
    assert await needed_mib("weights") == round(engine_weights(*sizes, "float32") / 2**20, 2)
    free.write_text(str(engine_weights(*sizes, "float32")))
    tokens = 64 * (128 + {"sglang": 64, "vllm": 32}[name])  # what a CPU's cache is asked to hold
    assert await needed_mib("KV cache") == pytest.approx(tokens * cache_per_token(*sizes, 4) / 2**20, rel=0.01)
    free.write_text(str(1 << 40))
    await hybrid.publish()
    assert len((await parts.router.generate(REQUEST)).tokens) == 110


@pytest.mark.parametrize("running", [VLLM], indirect=True)
async def test_vllm_takes_the_batch_size_that_it_would_for_offline_use(running):
    def batch_tokens(engine):
        from vllm import EngineArgs
        from vllm.config import SchedulerConfig
        from vllm.usage.usage_lib import UsageContext

        found = engine._llm.vllm_config.scheduler_config.max_num_batched_tokens
        offline = EngineArgs.get_batch_defaults(1)[0][UsageContext.LLM_CLASS]
        return found, offline, SchedulerConfig.DEFAULT_MAX_NUM_BATCHED_TOKENS

    _, engine, _ = running
    found, offline, fallback = await run_in(engine.process, batch_tokens, engine)
    assert found == offline > fallback
