"""SmolLM3 was a generic Hugging Face model before Megatron had it, and what was saved then must still open."""

import pytest

from megarl.config.loading import load_recipe
from megarl.errors import InputError
from megarl.learners.state_files import StateFiles
from megarl.trainer.checkpoints.changes import describe_experiment
from megarl.weights.files.folder import find_architecture

import reference
import rigs
import tiny
from probes import LearnerProbe

pytestmark = pytest.mark.slow


def test_both_back_ends_identify_the_model_by_the_same_digests(model_folder):
    specs = [rigs.learner_spec(model_folder("smollm3"), backend=backend) for backend in ("fsdp", "megatron")]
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
    ("saver", "loader"), [("fsdp", "megatron"), pytest.param("megatron", "fsdp", marks=pytest.mark.full)]
)
async def test_a_checkpoint_resumes_on_the_other_back_end(ray_cluster, model_folder, tmp_path, saver, loader):
    folder, batch = model_folder("smollm3"), tiny.awkward_batch()

    async def weights_after_an_update(actor):
        await rigs.grpo_update(actor, batch)
        (parameters,) = await (await rigs.probe(actor.ranks)).call(LearnerProbe.weights)
        return rigs.canonical(actor.spec, parameters)

    adam = {"eps": 1e-3}  # so that rounding in a tiny gradient stays tiny in the update
    async with rigs.actor_on(ray_cluster, 1, rigs.learner_spec(folder, backend=saver, optimizer=adam)) as actor:
        await rigs.grpo_update(actor, batch)
        updates, _ = await rigs.save(actor, tmp_path / "saved")
        expected = await weights_after_an_update(actor)
    async with rigs.actor_on(ray_cluster, 1, rigs.learner_spec(folder, backend=loader, optimizer=adam)) as actor:
        await (await rigs.state_files(actor)).call(StateFiles.load, tmp_path / "saved", updates)
        found = await weights_after_an_update(actor)

    original = reference.weights(reference.load(folder))
    assert max((expected[name] - original[name]).abs().max() for name in original) > 1e-3
    assert max((found[name] - expected[name]).abs().max() for name in original) < 1e-6
