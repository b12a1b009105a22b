"""Checks for contradictions between the sections of a recipe. They need no model, data or device."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal

from megarl.config.fields import MAX_SAMPLES_PER_STEP
from megarl.config.frozen import ReferenceConfig, TeacherConfig
from megarl.config.placement import learner_config, parallel_of, place, place_actor, pool_sizes
from megarl.config.roles import WITH_DEVICES
from megarl.config.run import RunConfig
from megarl.config.schema import LearnerConfig, Recipe
from megarl.errors import InputError, did_you_mean

# The command that a recipe is loaded for. `plan` checks the parallel layout itself, since it may search for another.
Command = Literal["train", "eval", "sft", "dpo", "reward-model", "plan", "session"]
OFFLINE = ("sft", "dpo", "reward-model")  # the commands that train on given texts, and start no engine
NO_DATA = "(none)"  # stands in for `data.train` in the recipe of a session, which needs no data
_MAX_SAMPLES_UNDER_WAY = 4 * MAX_SAMPLES_PER_STEP


def check_recipe(recipe: Recipe, command: Command) -> None:
    """Raise InputError for the first contradiction that matters to this command."""
    _check_back_ends(recipe)
    if command == "session":
        _check_roles(recipe)
        _check_episodes(recipe)
        _check_temperature(recipe)
        check_layout(recipe)
        return
    if command in OFFLINE:
        if command == "dpo":
            _check_reference(recipe)
            _check_shared_devices(recipe, ["reference"])
        place_actor(recipe)
    else:
        _check_roles(recipe)
        _check_episodes(recipe)
    if command == "eval" and recipe.data.val is None:
        raise InputError("there is nothing to evaluate; set data.val")
    if command != "eval":
        _check_best(recipe)
        _check_profile(recipe)
    if command == "eval":
        _check_placement(recipe)
        if recipe.algorithm.distill_coef and recipe.rollout.temperature == 0:
            raise InputError("the KL to the teacher is taken at rollout.temperature, which must be above 0")
    if command in ("train", "plan"):
        _check_batch(recipe)
        _check_sampling(recipe)
        _check_staleness(recipe)
    if command == "train":
        check_layout(recipe)


def check_layout(recipe: Recipe, with_engines: bool = True) -> None:
    """Raise InputError if the parallel sizes do not fit the devices, or a micro-batch cannot hold the longest sample.

    These checks need no model. Without engines, as in SFT, only the actor's placement is checked.
    """
    if not with_engines:
        place_actor(recipe)
        return
    _check_placement(recipe)
    _check_token_cap(recipe, "actor", recipe.actor, parallel_of(recipe, "actor").row_multiple)
    if recipe.critic is not None:
        _check_token_cap(recipe, "critic", recipe.critic, parallel_of(recipe, "critic").row_multiple)
    for role, is_loaded in (("reference", recipe.loads_reference), ("teacher", recipe.algorithm.distill_coef)):
        if is_loaded:
            _check_token_cap(recipe, "actor", recipe.actor, parallel_of(recipe, role).row_multiple)


def keys_for_rl(recipe: Recipe) -> list[str]:
    """List the sections and keys that differ from their defaults, and that training on given texts does not read."""
    given = recipe.model_dump(exclude_defaults=True, exclude={"reference"} if recipe.dpo else None)
    sections = [name for name in ("algorithm", "rollout", *WITH_DEVICES) if given.get(name)]
    keys = {
        "data": ["max_prompt_tokens", "sampler", "generator"],
        "cluster": ["placement"],
        "run": ["max_staleness", "fixed_order", "updates_per_step", "passes_per_step", "save_rollouts", "replay"],
    }
    return sections + [f"{name}.{key}" for name in keys for key in keys[name] if key in given.get(name, {})]


def keys_unused_by_a_session(recipe: Recipe) -> list[str]:
    """List the keys that differ from their defaults, and that only megarl's own loops read."""
    given = recipe.model_dump(exclude_defaults=True)
    used = ["data.max_prompt_tokens", "data.chat_template_args", "data.image_hosts", "data.image_store", "run.seed"]
    if recipe.data.train == [NO_DATA]:
        used.append("data.train")
    if Path(recipe.run.dir) == Path(RunConfig().dir).absolute():  # the default, which loading has made absolute
        used.append("run.dir")
    whole_sections = [f"{name}.{key}" for name in ("data", "reward", "run") for key in given.get(name, {})]
    schedule = ("warmup_steps", "warmup_share", "decay", "min_lr")
    in_part = {
        "algorithm": (
            "scale_by_std",
            "whiten_advantages",
            "gamma",
            "gae_lambda",
            "overlong_penalty",
            "kl_target",
            "reward_parts",
        ),
        "teacher": ("by_source",),
        "rollout": ("val", "extra_prompts"),
        "critic": ("warmup_steps",),
    }
    unused = [key for key in whole_sections if key not in used]
    unused += [f"{name}.{key}" for name, keys in in_part.items() for key in keys if key in given.get(name, {})]
    for name in ("actor", "critic"):
        unused += [f"{name}.optimizer.{key}" for key in schedule if key in given.get(name, {}).get("optimizer", {})]
    algorithm = recipe.algorithm
    if "advantage" in given.get("algorithm", {}) and algorithm.trains_on_reward and not algorithm.needs_critic:
        unused.append("algorithm.advantage")
    if recipe.algorithm.kl_coef and recipe.algorithm.kl_in == "reward":
        unused.append("algorithm.kl_in=reward")
    if recipe.algorithm.max_sampling_rounds > 1:
        unused.append("algorithm.max_sampling_rounds")
    return unused


def check_keys(section: str, given: Iterable[str], known: Collection[str], library: str) -> None:
    """Raise InputError if a section that is passed on to `library` has a key that the library does not know."""
    for key in given:
        if key not in known:
            raise InputError(f"{section}.{key} is unknown to {library}{did_you_mean(key, known)}")


def check_reserved(section: str, given: Iterable[str], reasons: Mapping[str, str]) -> None:
    """Raise InputError if a section that is passed on to a library has a key that megarl must set itself."""
    for key in given:
        if key in reasons:
            raise InputError(f"{section}.{key} cannot be set: {reasons[key]}")


def _check_back_ends(recipe: Recipe) -> None:
    """Refuse the actor's and the critic's keys that their backend does not support."""
    for role, config in (("actor", recipe.actor), ("critic", recipe.critic)):
        if config is not None and config.backend == "fsdp":
            needing_megatron = {
                f"{role}.megatron_args": config.megatron_args,
                f"{role}.grad_bucket_mib": config.grad_bucket_mib,
                f"{role}.aux_loss_coef": config.aux_loss_coef,
                f"{role}.deep_ep": config.deep_ep,
                f"{role}.lora.experts": config.lora and config.lora.experts,
                f"{role}.recompute=selective": config.recompute == "selective",
                "algorithm.routing_replay": role == "actor" and recipe.algorithm.routing_replay,
            }
            for key, used in needing_megatron.items():
                if used:
                    raise InputError(f"{key} is not offered with {role}.backend=fsdp; drop it, or use megatron")
        elif config is not None and config.fsdp_size:
            raise InputError(f"{role}.fsdp_size has no effect unless {role}.backend=fsdp")
    for role in (role for role in WITH_DEVICES if (section := getattr(recipe, role)) and not section.devices):
        follows_megatron = role == "critic" or recipe.actor.backend == "megatron"
        config = learner_config(recipe, role)
        if config.backend == "fsdp" and follows_megatron and config.parallel.copy_size > 1:
            raise InputError(f"{role}.backend=fsdp cannot follow actor.parallel; set {role}.devices, or use megatron")


def _check_episodes(recipe: Recipe) -> None:
    """Refuse multi-turn limits that cannot work together, and a recipe in which nothing gives a reward."""
    agent, reward = recipe.agent, recipe.reward
    if agent.tools and agent.max_turns == 1:
        raise InputError("agent.max_turns=1 ends an episode before the model sees a tool's output; use 2 or more")
    if agent.multi_turn and recipe.rollout.ignore_eos and agent.max_turns > 1 and not agent.max_turn_tokens:
        raise InputError("rollout.ignore_eos leaves no room for a second turn; set agent.max_turn_tokens")
    if recipe.has_episode_workers and agent.timeout_s >= recipe.cluster.timeout_s:
        raise InputError(
            f"agent.timeout_s={agent.timeout_s:g} must be below cluster.timeout_s={recipe.cluster.timeout_s:g}, or a "
            "long episode would pass for a stalled worker"
        )
    turns_give_rewards = agent.multi_turn and reward.turn_weight != 0
    if recipe.algorithm.trains_on_reward and not (reward.scores_answers or turns_give_rewards):
        raise InputError("reward.rule_weight=0 leaves nothing to give a reward")


def _check_best(recipe: Recipe) -> None:
    """Refuse a `run.keep_best` that ranks by a validation metric, unless every regular checkpoint is validated."""
    run = recipe.run
    if run.keep_best and (run.best_metric or "val").removeprefix("-").startswith("val"):
        if recipe.data.val is None:
            raise InputError("run.keep_best ranks checkpoints by validation; set data.val, or another run.best_metric")
        if not run.eval_every or run.save_every % run.eval_every:
            raise InputError(
                f"run.keep_best needs each checkpoint validated; make run.save_every={run.save_every} a multiple of "
                f"run.eval_every={run.eval_every}"
            )


def _check_profile(recipe: Recipe) -> None:
    run = recipe.run
    if run.profile_ranks != "all" and (rank := max(run.profile_ranks)) >= recipe.cluster.devices:
        raise InputError(f"run.profile_ranks has {rank}, and there are {recipe.cluster.devices} device(s)")


def _check_batch(recipe: Recipe) -> None:
    """Refuse too many samples in a step, or in progress at once, since the driver holds them all in memory."""
    run, group = recipe.run, recipe.rollout.samples_per_prompt
    samples = run.prompts_per_step * group
    product = f"run.prompts_per_step={run.prompts_per_step} x rollout.samples_per_prompt={group}"
    if samples > MAX_SAMPLES_PER_STEP:
        raise InputError(f"{product} is over the limit of {MAX_SAMPLES_PER_STEP} samples in a step; lower one")
    if recipe.prompts_under_way * group > _MAX_SAMPLES_UNDER_WAY:
        extra = recipe.rollout.extra_prompts
        cause = f"rollout.extra_prompts={extra}" if extra else f"run.max_staleness={run.max_staleness}"
        raise InputError(
            f"{product}, with {cause}, is over the limit of {_MAX_SAMPLES_UNDER_WAY} samples under way; lower one"
        )


def _check_sampling(recipe: Recipe) -> None:
    if recipe.algorithm.routing_replay and recipe.run.replay:
        raise InputError("saved rollouts hold no routes, so run.replay needs algorithm.routing_replay=false")
    _check_temperature(recipe)
    if recipe.rollout.samples_per_prompt < 2 and recipe.algorithm.compares_within_groups:
        raise InputError(
            f"rollout.samples_per_prompt=1 leaves {recipe.algorithm.name} nothing to compare an answer with; "
            "use 2 or more, or ppo, remax or reinforce_pp"
        )


def _check_temperature(recipe: Recipe) -> None:
    if recipe.rollout.temperature == 0:
        raise InputError(
            "rollout.temperature=0 makes a group's answers identical and leaves no distribution to train; raise it"
        )


def _check_token_cap(recipe: Recipe, role: str, config: LearnerConfig, multiple: int) -> None:
    """Refuse a micro-batch limit below the longest sample's length, rounded up to a multiple of `multiple`."""
    cap = config.max_tokens_per_microbatch
    prompt, response, key = recipe.data.max_prompt_tokens, recipe.rollout.max_response_tokens, "rollout"
    if role == "actor" and recipe.algorithm.distill_coef and recipe.rollout.val_response_tokens > response:
        response, key = recipe.rollout.val_response_tokens, "rollout.val"  # the teacher reads validation's answers
    needed = -(-(prompt + response) // multiple) * multiple
    if cap != "auto" and cap < needed:
        raise InputError(
            f"{role}.max_tokens_per_microbatch={cap} cannot hold the longest sample (data.max_prompt_tokens={prompt} "
            f"+ {key}.max_response_tokens={response}); raise it to {needed}, or lower those limits"
        )


def _check_roles(recipe: Recipe) -> None:
    """Refuse role keys that have no effect, and a role that shares the actor's devices with another layout."""
    if recipe.rollout.devices and recipe.cluster.placement != "split":
        raise InputError("rollout.devices has no effect unless cluster.placement=split")
    if recipe.dpo is not None:
        raise InputError("the `dpo` section is read only by `megarl dpo`; remove it with dpo=null")
    _check_reference(recipe)
    if not recipe.algorithm.trains_on_reward:
        _check_unused_reward(recipe)
    if recipe.algorithm.distill_coef and not recipe.teacher.paths:
        raise InputError("distillation needs a teacher; set teacher.path")
    if recipe.teacher != TeacherConfig() and not recipe.algorithm.distill_coef:
        raise InputError(
            "the teacher's keys have no effect here; set algorithm.name=distill or, to distil beside the reward, "
            "algorithm.distill_coef"
        )
    _check_shared_devices(recipe, WITH_DEVICES)


def _check_unused_reward(recipe: Recipe) -> None:
    """Refuse what would need the rewards of training's answers, which distillation alone does not compute."""
    reward, advice = recipe.reward, "to train on the reward as well, set algorithm.advantage=grpo"
    if recipe.data.sampler:
        raise InputError(f"data.sampler chooses rows by their rewards, and training scores none; {advice}")
    if recipe.data.val is None and any((reward.function, reward.terms, reward.model, reward.judge)):
        raise InputError(f"at algorithm.advantage=none the reward scores only data.val, which is not set; {advice}")


def _check_reference(recipe: Recipe) -> None:
    if recipe.reference != ReferenceConfig() and not recipe.loads_reference:
        unneeded = f"with dpo.loss={recipe.dpo.loss}" if recipe.dpo else "at algorithm.kl_coef=0"
        cause = "with actor.lora" if recipe.needs_reference else unneeded
        raise InputError(f"the reference's keys have no effect {cause}, which loads none")


def _check_shared_devices(recipe: Recipe, roles: Iterable[str]) -> None:
    for role in roles:
        section = getattr(recipe, role)
        if section and not section.devices and parallel_of(recipe, role) != recipe.actor.parallel:
            raise InputError(
                f"{role}.parallel must equal actor.parallel while they share devices, and so Megatron's groups; "
                f"set {role}.devices to give it its own"
            )


def _check_placement(recipe: Recipe) -> None:
    if judge := recipe.reward.judge:
        owner, devices = "its" if judge.devices else "the actor's", judge.devices or pool_sizes(recipe)["actor"]
        if devices % judge.tp or recipe.cluster.devices_per_node % judge.tp:
            raise InputError(f"reward.judge.tp={judge.tp} must divide {owner} {devices} device(s), and those of a node")
    place(recipe)


def _check_staleness(recipe: Recipe) -> None:
    run, extra = recipe.run, recipe.rollout.extra_prompts
    if extra > run.prompts_per_step * run.max_staleness:
        raise InputError(
            f"rollout.extra_prompts={extra} cannot be trained on within run.max_staleness={run.max_staleness} step(s) "
            f"of {run.prompts_per_step} prompts; raise run.max_staleness to {-(-extra // run.prompts_per_step)}"
        )
    if extra and run.fixed_order is True:
        raise InputError("rollout.extra_prompts trains on the first groups to finish; remove run.fixed_order=true")
    if steps := run.max_staleness:
        if recipe.cluster.placement != "split" and not extra:
            raise InputError(
                f"run.max_staleness={steps} needs cluster.placement=split, or rollout.extra_prompts: colocated "
                "engines sleep during training"
            )
        if recipe.algorithm.correction == "none":
            cause = f"rollout.extra_prompts={extra}" if extra else f"run.max_staleness={steps}"
            raise InputError(f"{cause} needs algorithm.correction=truncate or mask, since old samples are biased")
