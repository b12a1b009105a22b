"""What makes a GPU fast, as far as counting shows it: kernels launched, bytes moved, and activations kept."""

import importlib.machinery
import sys
import types

import numpy as np
import pytest
import torch
from counting import CountedTritonKernel, Launches, launches_on_a_gpu

from megarl.algorithms.objectives import LikelihoodObjective
from megarl.cluster.launch import open_cluster
from megarl.config.cluster import ClusterConfig
from megarl.learners import flash_versions, log_probs
from megarl.learners.kernels import Kernels
from megarl.models.families import read_architecture
from megarl.sample import Sample, with_token_mean

import rigs
import tiny
from probes import LearnerProbe

pytestmark = pytest.mark.slow

UNFUSED_BYTES_A_LOGIT = 110  # of the head in torch's operators at c667ac8, for Qwen3-8B at TP4


@pytest.mark.parametrize(("width", "vocab"), [(4096, 151936 // 4), (4096, 151936), (2048, 151936), (7168, 129280 // 2)])
def test_the_head_moves_at_most_a_quarter_of_the_bytes_of_an_unfused_one(monkeypatch, figure, width, vocab):
    triton = pytest.importorskip("triton")
    from megarl.learners.kernels import fused

    launches, tokens = Launches(lambda tensor: tensor.is_meta), 8192
    for name in [name for name, value in vars(fused).items() if isinstance(value, triton.JITFunction)]:
        monkeypatch.setattr(fused, name, CountedTritonKernel(launches, name))
    monkeypatch.setattr(log_probs, "kernels_for", lambda _: fused)
    monkeypatch.setitem(log_probs.HEAD_CHUNK, "meta", log_probs.HEAD_CHUNK["cuda"])
    hidden, weight = (torch.empty(rows, width, dtype=torch.bfloat16, device="meta") for rows in (tokens, vocab))
    inputs, labels = (hidden.requires_grad_(), weight.requires_grad_()), torch.empty(tokens, dtype=int, device="meta")
    with launches:
        outputs = log_probs.log_probs_and_entropy(*inputs, labels, 1.0, log_probs.VocabShard(0, vocab))
        torch.autograd.grad(sum(outputs).sum(), inputs)
    figure("bytes a logit", per_logit := launches.bytes / (tokens * vocab))
    figure("kernels", launches.kernels.total())
    assert 6 < per_logit <= UNFUSED_BYTES_A_LOGIT / 4  # the gradient in bf16 is written once, and read twice


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "key", "config"),
    [
        ("qwen3-moe", "num_experts", {}),
        ("qwen3-moe", "num_experts", {"lora": {"rank": 4, "experts": True}}),
        ("gpt-oss", "num_local_experts", {}),
    ],
    ids=["experts", "experts-lora", "gpt-oss"],
)
async def test_an_updates_kernels_do_not_grow_with_the_experts(tmp_path, monkeypatch, figure, name, key, config):
    from megarl.learners.kernels import fused

    def as_one_kernel(function):
        def run(*args):
            with launches.one_kernel(function.__name__, args):
                return function(*args)

        return run

    counted = []
    for experts in (4, 32):
        folder = tiny.save_model(name, tmp_path / str(experts), **{key: experts})
        spec = rigs.learner_spec(folder, dtype="bfloat16", device="cuda", **config)
        async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
            batch = tiny.token_mean(tiny.awkward_batch())
            await actor.forward_backward(batch, LikelihoodObjective())  # the first also sets things up
            with monkeypatch.context() as patch, launches_on_a_gpu(patch) as launches:
                for kernel in (kernel for kernel in vars(Kernels) if not kernel.startswith("_")):
                    patch.setattr(fused, kernel, as_one_kernel(getattr(fused, kernel)))
                await actor.forward_backward(batch, LikelihoodObjective())
        counted.append(launches.kernels)
    figure("kernels in a pass", counted[1].total())
    assert counted[0] == counted[1] and counted[0]["aten._grouped_mm.default"] >= 4 * len(spec.architecture.layers)


@pytest.mark.gpu
async def test_the_experts_read_their_row_counts_from_the_host(model_folder, monkeypatch):
    read, on_a_gpu = torch.Tensor.tolist, []

    def noting(tensor):
        if sys._getframe(1).f_code.co_name in ("row_ends", "sort_chunks"):
            on_a_gpu.append(tensor.is_cuda)
        return read(tensor)

    spec = rigs.learner_spec(model_folder("deepseek"), dtype="bfloat16", device="cuda")
    async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
        monkeypatch.setattr(torch.Tensor, "tolist", noting)
        await rigs.grpo_update(actor, tiny.awkward_batch())
    assert set(on_a_gpu) == {False}


@pytest.mark.gpu(count=4)
async def test_at_cp4_a_rank_keeps_at_most_three_tenths_of_the_activations(tmp_path, figure):
    """Every query head has keys of its own, which is the worst case."""
    models = {
        "grouped-query": tiny.save_model("qwen3", tmp_path / "qwen3", num_key_value_heads=8),
        "latent": tiny.save_model("deepseek", tmp_path / "deepseek", qk_nope_head_dim=16, v_head_dim=16),
    }
    random = np.random.default_rng(0)
    batch = with_token_mean([Sample(*np.split(random.integers(tiny.VOCAB, size=250), [50])) for _ in range(4)])
    async with open_cluster(ClusterConfig(devices_per_node=4), "cuda") as cluster:
        for kind, folder in models.items():
            kept = {}
            for cp in (1, 4):
                spec = rigs.learner_spec(folder, 1, {"cp": cp}, "bfloat16", "cuda")
                async with rigs.actor_on(cluster, cp, spec) as actor:
                    probe = await rigs.probe(actor.ranks)
                    kept[cp] = max(await probe.call(LearnerProbe.kept_bytes, [batch], LikelihoodObjective()))
            figure(f"{kind}: per mille of CP1's", round(1000 * kept[4] / kept[1]))
            assert 0.15 < kept[4] / kept[1] <= 0.3, kind


@pytest.mark.gpu(count=2)
async def test_megatrons_fusions_are_on_by_default(model_folder):
    spec = rigs.learner_spec(model_folder("deepseek"), 1, {"ep": 2}, "bfloat16", "cuda")
    fusions = "gradient_accumulation_fusion", "moe_shared_expert_overlap"
    async with (
        open_cluster(ClusterConfig(devices_per_node=2), "cuda") as cluster,
        rigs.actor_on(cluster, 2, spec) as actor,
    ):
        assert (
            await (await rigs.probe(actor.ranks)).call(LearnerProbe.megatron_settings, *fusions) == [[True, True]] * 2
        )


@pytest.fixture
def later_flash_attention(monkeypatch):
    """Puts a package in the place of FlashAttention 4, whose kernels are torch's own. Gives a way to break them."""
    from torch.nn.attention import _registry

    package = types.ModuleType("flash_attn.cute")
    package.__spec__ = importlib.machinery.ModuleSpec(package.__name__, None)
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setitem(flash_versions._VERSIONS, "FA3", ("a_package_that_is_missing", (9,)))
    monkeypatch.setitem(flash_versions._VERSIONS, "FA4", (package.__name__, range(100)))
    monkeypatch.setitem(_registry._FLASH_ATTENTION_IMPLS, "FA4", lambda: types.SimpleNamespace(remove=lambda: None))
    attend, calls = flash_versions.packed_attention, []

    def break_with(fault):
        def faulty(*args):
            calls.append(torch.nn.attention.current_flash_attention_impl())
            return fault(attend, *args) if calls[-1] else attend(*args)

        monkeypatch.setattr(flash_versions, "packed_attention", faulty)

    return break_with


@pytest.mark.gpu
async def test_a_later_flash_attention_is_used_for_the_learners_passes_alone(
    later_flash_attention, model_folder, monkeypatch
):
    from megarl.learners import attention

    flash, versions = attention._flash, []
    spec = rigs.learner_spec(model_folder("qwen3"), dtype="bfloat16", device="cuda")
    async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
        current = torch.nn.attention.current_flash_attention_impl
        monkeypatch.setattr(attention, "_flash", lambda *args: versions.append(current()) or flash(*args))
        await rigs.grpo_update(actor, tiny.awkward_batch())
    assert set(versions) == {"FA4"} and current() is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda attend, *args: attend(*args[:-1]), "its results differ"), (lambda *_: 1 / 0, "ZeroDivisionError")],
    ids=["ignores-the-window", "raises"],
)
def test_a_later_flash_attention_that_does_not_work_for_the_model_is_left_out(later_flash_attention, fault, message):
    later_flash_attention(fault)
    with pytest.warns(UserWarning, match=f"FA4 does not work for this model: .*{message}"):
        model = read_architecture(tiny.settings_of("gemma3"))
        assert flash_versions.fastest_flash_attention(model, torch.device("cuda")) is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
async def test_a_gpu_quantises_to_the_bits_that_a_cpu_does(dtype):
    from megarl.cluster.rendezvous import new_rendezvous
    from megarl.cluster.workers import Worker
    from megarl.learners.world import World
    from megarl.weights.layouts.cuts import whole_layout
    from megarl.weights.sync.buckets import reader
    from megarl.weights.sync.fp8 import Quantiser

    model, name = tiny.architecture(1, 256, 2, 2, 128, 300, 8), "model.layers.0.mlp.up_proj.weight"
    matrix, device = torch.randn(300, 256), torch.device("cuda")
    matrix[:128, :128] = 0
    async with open_cluster(ClusterConfig(), "cuda") as cluster:
        await Worker.create(
            "rank", *cluster.processes, World, 0, 1, "cuda", await new_rendezvous(cluster.processes), 60
        )
        quantiser = Quantiser(reader({name: matrix.to(device)}), whole_layout(model, [name]), [name], dtype, device)
        quantiser.measure()
    values, scales = tiny.in_fp8(matrix.to(getattr(torch, dtype)).float())
    assert (
        quantiser.read(name, ((100, 290), (7, 256)))
        .cpu()
        .view(torch.uint8)
        .equal(values[100:290, 7:].view(torch.uint8))
    )
    assert quantiser.read(f"{name}_scale_inv", ((0, 3), (0, 2))).cpu().equal(scales)
