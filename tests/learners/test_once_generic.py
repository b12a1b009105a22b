"""A release trained some families on FSDP2 as generic models, and what it saved must still open."""

from dataclasses import replace

import pytest

from megarl.config.loading import load_recipe
from megarl.errors import InputError
from megarl.learners.state_files import StateFiles
from megarl.trainer.checkpoints.changes import describe_experiment
from megarl.weights.files.folder import find_architecture, open_folder
from megarl.weights.hf_model import read_generic_model

import reference
import rigs
import tiny
from probes import LearnerProbe

pytestmark = pytest.mark.slow


def spec_of(folder, backend, **config):
    """The back end `generic` is FSDP2, with the model as that release read it."""
    if backend != "generic":
        return rigs.learner_spec(folder, backend=backend, **config)
    generic = open_folder(str(folder), read_generic_model(folder, classifier_allowed=False))
    return replace(rigs.learner_spec(folder, backend="fsdp", **config), model=generic)


@pytest.mark.parametrize("name", tiny.ONCE_GENERIC)
def test_a_checkpoint_identifies_the_model_by_the_same_digests(model_folder, name):
    specs = [spec_of(model_folder(name), backend) for backend in ("generic", "megatron")]
    assert [spec.architecture.layers_are_exact for spec in specs] == [False, True]
    generic, native = (describe_experiment("train", load_recipe("llama3_70b"), 1, [spec], {}) for spec in specs)
    assert native.digests == generic.digests


@pytest.mark.parametrize("changes", [{"use_sliding_window": True, "sliding_window": 5}, {"rope_interleaved": True}])
def test_fsdp_still_takes_settings_that_megatron_refuses(tmp_path, changes):
    folder = str(tiny.save_model("smollm3", tmp_path, **changes))
    assert find_architecture(folder, backend="fsdp").context == tiny.SIZES["max_position_embeddings"]
    with pytest.raises(InputError, match=r"does not implement.*; set actor\.backend=fsdp"):
        find_architecture(folder, backend="megatron")


@pytest.mark.parametrize(
    ("name", "saver", "loader"),
    [
        ("qwen3.5-moe", "generic", "megatron"),
        ("gpt-oss", "generic", "fsdp"),
        *(
            pytest.param(name, "generic", "megatron", marks=pytest.mark.full)
            for name in ("smollm3", "gpt-oss", "gemma3")
        ),
        *(
            pytest.param(name, "generic", "fsdp", marks=pytest.mark.full)
            for name in ("qwen3-next", "glm-moe", "glm-lite")
        ),
        *(pytest.param(name, "megatron", "fsdp", marks=pytest.mark.full) for name in ("smollm3", "qwen3-next")),
        pytest.param("gpt-oss", "fsdp", "megatron", marks=pytest.mark.full),
    ],
)
async def test_a_checkpoint_resumes_on_another_back_end(ray_cluster, model_folder, tmp_path, name, saver, loader):
    folder, batch = model_folder(name), tiny.awkward_batch()

    async def weights_after_an_update(actor):
        await rigs.grpo_update(actor, batch)
        (parameters,) = await (await rigs.probe(actor.ranks)).call(LearnerProbe.weights)
        # On FSDP2, the parameters are transformers' own whether or not the model is read as a generic one.
        return rigs.canonical(spec_of(folder, actor.spec.config.backend), parameters)

    adam = {"eps": 1e-3}  # so that rounding in a tiny gradient stays tiny in the update
    async with rigs.actor_on(ray_cluster, 1, spec_of(folder, saver, optimizer=adam)) as actor:
        await rigs.grpo_update(actor, batch)
        updates, _ = await rigs.save(actor, tmp_path / "saved")
        expected = await weights_after_an_update(actor)
    async with rigs.actor_on(ray_cluster, 1, spec_of(folder, loader, optimizer=adam)) as actor:
        await (await rigs.state_files(actor)).call(StateFiles.load, tmp_path / "saved", updates)
        found = await weights_after_an_update(actor)

    original = reference.weights(reference.load(folder))
    assert max((expected[key].flatten() - original[key].flatten()).abs().max() for key in original) > 1e-3
    assert max((found[key] - expected[key]).abs().max() for key in original) < 1e-6
