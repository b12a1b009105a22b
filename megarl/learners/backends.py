"""Choosing a training back end, Megatron or FSDP2, by name. Neither library is imported until it is used."""

from megarl.config.roles import ACTOR
from megarl.errors import InputError
from megarl.learners import megatron
from megarl.learners.learner import Learner, LearnerSpec
from megarl.learners.world import World


def check_spec(spec: LearnerSpec) -> None:
    """Raise InputError for a mistake in the spec that only the model's folder or the back end's library can find."""
    lora = spec.config.lora
    if spec.role is ACTOR and spec.model.adapter and lora and lora.export == "adapter":
        raise InputError(
            "actor.lora.export=adapter needs a whole model as its base, and model.path is itself an adapter; "
            "set actor.lora.export=merged"
        )
    if spec.config.backend == "megatron":
        megatron.check_spec(spec)


def build_learner(spec: LearnerSpec, world: World) -> Learner:
    if spec.config.backend == "megatron":
        return megatron.build_learner(spec, world)
    from megarl.learners.fsdp.learner import FSDPLearner

    return FSDPLearner(spec, world)
