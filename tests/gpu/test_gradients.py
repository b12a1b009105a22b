"""The gradient on GPUs against transformers' on a CPU: over NCCL, and with whichever fused libraries are installed."""

import contextlib
import importlib.util

import published
import pytest
import torch

from megarl.cluster.launch import open_cluster
from megarl.config.cluster import ClusterConfig
from megarl.config.schema import AlgorithmConfig

import reference
import rigs
import tiny
from probes import LearnerProbe

pytestmark = pytest.mark.slow

UNCLIPPED = {"max_grad_norm": None}
# With heads that flash attention takes. Every expert is chosen, so that rounding cannot change a choice.
FOR_BF16 = {
    "latent": {"name": "deepseek", "qk_nope_head_dim": 16, "v_head_dim": 16}
    | {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1},
    "experts": {"name": "qwen3-moe", "num_experts_per_tok": 4},
    "sinks": {"name": "gpt-oss", "num_experts_per_tok": 4, "swiglu_limit": 7.0},
}


@pytest.fixture(scope="module")
async def gpus():
    """Gives a cluster with that many GPUs. Ray's processes take long to start, so tests share them where they can."""
    open_clusters = {}
    async with contextlib.AsyncExitStack() as stack:

        async def cluster_of(devices):
            if devices not in open_clusters:
                await stack.aclose()
                open_clusters.clear()
                opening = open_cluster(ClusterConfig(devices_per_node=devices), "cuda")
                open_clusters[devices] = await stack.enter_async_context(opening)
            return open_clusters[devices]

        yield cluster_of


def case(name, devices, backend="megatron", **parallel):
    copies = devices // (parallel.get("tp", 1) * parallel.get("pp", 1) * parallel.get("cp", 1))
    sizes = [f"{kind}{size}" for kind, size in (parallel | {"dp": copies}).items() if size > 1]
    label = "-".join([name, backend, *(sizes or ["alone"])])
    return pytest.param(name, devices, backend, parallel, id=label, marks=pytest.mark.gpu(count=devices))


def by_devices(cases):
    return pytest.mark.parametrize(
        ("name", "devices", "backend", "parallel"), sorted(cases, key=lambda case: case.values[1])
    )


def transformers_gradient(folder, batch, dtype=torch.float32):
    model = reference.load(folder).to(dtype)
    reference.grpo_loss(model, batch, rigs.TEMPERATURE, AlgorithmConfig(), rigs.SAMPLING.max_tokens).backward()
    return reference.gradients(model)


MODELS = ("qwen3", "llama-biased", "qwen3-moe", "deepseek")
ON_TWO = [{"tp": 2}, {"pp": 2}, {"pp": 2, "vpp": 2}, {"cp": 2}, {}]


@by_devices(
    [
        *(case(name, 1) for name in (*MODELS, *published.FAMILIES)),
        *(case(name, 2, **parallel) for name in published.FAMILIES for parallel in ({"tp": 2}, {"cp": 2})),
        *(case(name, 2, **parallel) for name in MODELS for parallel in ON_TWO),
        case("mixtral", 2, ep=2),
        case("deepseek", 2, tp=2, ep=2),
        case("qwen3", 2, "fsdp"),
        case("minimax", 2, "fsdp"),  # of which a short sequence leaves parameters unused
        case("qwen3", 8, tp=2, pp=2),
        case("deepseek", 8, tp=2, cp=2, ep=4, pp=2),
    ]
)
async def test_the_fp32_gradient_equals_transformers(gpus, model_folder, name, devices, backend, parallel):
    batch, options = tiny.awkward_batch(), {"max_tokens_per_microbatch": 64, "optimizer": UNCLIPPED}
    spec = rigs.learner_spec(model_folder(name), pp=parallel, device="cuda", backend=backend, **options)
    async with rigs.actor_on(await gpus(devices), devices, spec) as actor:
        await rigs.grpo_update(actor, batch)
        error, tensor = await rigs.gradient_error(actor, transformers_gradient(model_folder(name), batch))
        assert error < 1e-4, tensor
        if backend == "megatron":
            [used, *_] = await (await rigs.probe(actor.ranks)).call(LearnerProbe.libraries)
            installed = [library for library in ("transformer_engine", "apex") if importlib.util.find_spec(library)]
            assert used == {"fused_layers": "transformer_engine" in installed, "adam": [*installed, "torch"][0]}


@by_devices(
    [
        *(case(name, 1) for name in ("qwen3", "qwen2-yarn", "latent", "qwen3.5", "sinks", "gemma3", "mistral")),
        *(case(name, 1, "fsdp") for name in ("qwen3", "olmo3", "qwen3.5", "sinks")),
        *(case(name, 2, cp=2) for name in ("qwen3.5", "sinks")),
        *(case(name, 2, **parallel) for name in ("qwen3", "latent") for parallel in ({"tp": 2}, {"cp": 2})),
        case("qwen3", 2, pp=2),
        case("qwen3", 2),
        case("qwen3", 2, "fsdp"),
        case("experts", 2, ep=2),
        case("latent", 2, ep=2),  # whose shared expert runs beside the exchange
        case("latent", 2, "deep-ep", ep=2),
    ]
)
async def test_the_bf16_gradient_is_as_near_to_the_exact_one_as_transformers_own(
    gpus, model_folder, tmp_path, figure, name, devices, backend, parallel
):
    folder = tiny.save_model(folder=tmp_path, **FOR_BF16[name]) if name in FOR_BF16 else model_folder(name)
    if backend == "deep-ep":
        pytest.importorskip("deep_ep", reason="actor.deep_ep needs sgl-deep-ep, which comes with SGLang")
    config = {"deep_ep": True} if backend == "deep-ep" else {"backend": backend}
    spec = rigs.learner_spec(folder, 1, parallel, "bfloat16", "cuda", optimizer=UNCLIPPED, **config)
    ours = theirs = 0.0
    async with rigs.actor_on(await gpus(devices), devices, spec) as actor:
        for batch in map(tiny.awkward_batch, range(5)):  # by rounding alone, one batch's ratio varies from 0.5 to 1.5
            exact, rounded = (transformers_gradient(folder, batch, dtype) for dtype in (torch.float32, torch.bfloat16))
            theirs += max(float((rounded[key] - exact[key]).abs().max() / exact[key].abs().max()) for key in exact)
            await rigs.grpo_update(actor, batch, lr=0.0)
            ours += (await rigs.gradient_error(actor, exact))[0]
        operators = await (await rigs.probe(actor.ranks)).call(
            LearnerProbe.operators, "outputs", [tiny.samples(batch[:3])]
        )
    figure("error over transformers' error", ours / theirs)
    assert ours < 1.5 * theirs
    flash = "aten::_flash_attention_forward" if name == "sinks" else "torch_attn::_varlen_attn"
    assert all(flash in of_rank for of_rank in operators)
