"""The checks before a `megarl.Session` starts, whose caller supplies the prompts, the rewards and the loop."""

from collections.abc import Callable

from megarl.cluster.devices import tune_this_process
from megarl.config.checks import keys_unused_by_a_session
from megarl.config.plugins import forget_user_code
from megarl.config.reward import RewardConfig
from megarl.config.run import RunConfig
from megarl.config.schema import DataConfig, Recipe
from megarl.errors import InputError
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.prepare import prepare


def prepare_session(recipe: Recipe, notice: Callable[[str], None]) -> Job:
    """Build a job with no data and no reward, and give notice of the keys that go unused. Raises InputError."""
    tune_this_process()
    forget_user_code()
    if unused := keys_unused_by_a_session(recipe):
        notice(f"A Session leaves these to your own loop, and does not use them: {', '.join(unused)}")
    if recipe.algorithm.distill_coef and recipe.teacher.path is None:
        raise InputError("a Session's samples have no data source, so it needs teacher.path")
    used_data = recipe.data.model_dump(
        include={"max_prompt_tokens", "chat_template_args", "image_hosts", "image_store"}
    )
    sections = {
        "data": DataConfig.model_construct(train=[], **used_data),
        "reward": RewardConfig(),
        "teacher": recipe.teacher.model_copy(update={"by_source": {}}),
        "run": RunConfig(seed=recipe.run.seed),
        "critic": recipe.critic and recipe.critic.model_copy(update={"warmup_steps": 0}),
    }
    return prepare(recipe.model_copy(update=sections), notice)
