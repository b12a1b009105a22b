"""The back ends by name. Neither library is imported until it is used."""

from megarl.training import megatron
from megarl.training.learner import Learner, LearnerSpec
from megarl.training.world import World


def check_spec(spec: LearnerSpec) -> None:
    """Raises InputError for what only the library can judge."""
    if spec.config.backend == "megatron":
        megatron.check_spec(spec)


def build_learner(spec: LearnerSpec, world: World) -> Learner:
    if spec.config.backend == "megatron":
        return megatron.build_learner(spec, world)
    from megarl.training.fsdp.learner import FSDPLearner

    return FSDPLearner(spec, world)
