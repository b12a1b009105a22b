"""Each newer family, in the layout in which it is published, against transformers' class for the whole model."""

import functools

import published
import pytest
import torch
from published import DENSE, SPARSE

from megarl.config.cluster import ClusterConfig
from megarl.config.schema import AlgorithmConfig
from megarl.trainer.export import export_actor

import reference
import rigs
import tiny
from probes import LearnerProbe
from rigs import SAMPLING, TEMPERATURE

pytestmark = pytest.mark.slow

BATCH = tiny.awkward_batch(long=True)
OTHERS = ("qwen2.5-vl", "qwen3-vl-moe", "smolvlm", "glm-moe-yarn")  # whose blocks the others have too


def case(name, devices, *marks, **config):
    sizes = [f"{key}{size}" for key, size in config.get("parallel", {}).items()]
    others = [value if isinstance(value, str) else key for key, value in config.items() if key != "parallel"]
    return pytest.param(name, devices, config, id="-".join([name, *sizes, *others, f"on{devices}"]), marks=marks)


def single_layouts(name):
    kinds = ("tp", "pp", "cp", "ep") if name in SPARSE else ("tp", "pp", "cp")
    return [case(name, 1, pytest.mark.full), *(case(name, 2, pytest.mark.full, parallel={kind: 2}) for kind in kinds)]


@functools.cache
def expected_gradient(folder):
    model = reference.load(folder)
    reference.grpo_loss(model, BATCH, TEMPERATURE, AlgorithmConfig(), SAMPLING.max_tokens).backward()
    return reference.gradients(model)


@pytest.mark.parametrize(
    ("name", "devices", "config"),
    [
        *(case(name, 4, parallel={"tp": 2, "cp": 2}, recompute="full") for name in DENSE),
        *(case(name, 4, parallel={"tp": 2, "cp": 2, "ep": 2}) for name in SPARSE),
        *(case(name, 2, parallel={"pp": 2}) for name in OTHERS),
        case("qwen3.5-vl", 4, parallel={"tp": 4}, recompute="selective"),  # more ranks than KV heads
        case("gpt-oss-mxfp4", 4, parallel={"tp": 4}, recompute="selective"),
        case("qwen3.5-moe-vl", 2, parallel={"pp": 2, "vpp": 2}),  # some chunks have no attention
        *(case(name, 2, backend="fsdp") for name in ("qwen3.5-moe-vl", "gpt-oss-mxfp4", "llava-granite")),
        *(layout for name in (*DENSE, *SPARSE) for layout in single_layouts(name)),
        *(case(name, 3, pytest.mark.full, backend="fsdp", recompute="full") for name in (*DENSE, *SPARSE, *OTHERS)),
    ],
)
async def test_the_gradient_equals_transformers_and_the_export_is_the_whole_model(
    ray_cluster, model_folder, tmp_path, figure, name, devices, config
):
    folder, options = model_folder(name), {"max_tokens_per_microbatch": 320, "optimizer": {"max_grad_norm": None}}
    others = {key: value for key, value in config.items() if key != "parallel"}
    spec, expected = (
        rigs.learner_spec(folder, 1, config.get("parallel", {}), **options, **others),
        expected_gradient(folder),
    )
    async with rigs.actor_on(ray_cluster, devices, spec) as actor:
        metrics = await rigs.grpo_update(actor, BATCH)
        error, tensor = await rigs.gradient_error(actor, expected)
        weights = await (await rigs.probe(actor.ranks)).call(LearnerProbe.weights)
        await export_actor(actor, ClusterConfig(bucket_mib=0.1), tmp_path / "hf", file_bytes=300_000)
    figure("relative gradient error", error)
    assert error < 1e-4, tensor
    assert metrics["actor/grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-4
    )

    exported, report = reference.load(tmp_path / "hf", output_loading_info=True)
    # transformers skips GLM's prediction layer by the number that it has in the real models.
    assert not report["missing_keys"] and all(".layers.4." in key for key in report["unexpected_keys"])
    assert max(rigs.largest_errors(spec, weights, reference.weights(exported)).values()) == 0
    before, after = rigs.stored_tensors(folder), rigs.stored_tensors(tmp_path / "hf")
    assert all(after[name] == before[name] for name in spec.model.carried)
    if name in published.MULTIMODAL and name not in published.GENERIC:
        assert {key: t["shape"] for key, t in after.items()} == {key: t["shape"] for key, t in before.items()}
        assert (tmp_path / "hf/preprocessor_config.json").exists()
