"""Contradictions between the sections of a recipe. They need no model, data or device to find."""

import difflib
from collections.abc import Collection, Iterable
from typing import Literal

from megarl.config.schema import CriticConfig, LearnerConfig, Recipe
from megarl.errors import InputError

Command = Literal["train", "eval", "sft"]


def check_recipe(recipe: Recipe, command: Command) -> None:
    _check_devices(recipe)
    if command == "eval" and recipe.data.val is None:
        raise InputError("there is nothing to evaluate; set data.val")
    if command != "eval":
        _check_best(recipe)
    if command != "train":
        return
    _check_sampling(recipe)
    _check_token_cap(recipe, "actor", recipe.actor)
    if recipe.critic is not None:
        _check_critic(recipe, recipe.critic)


def check_keys(section: str, given: Iterable[str], known: Collection[str], library: str) -> None:
    """For a section that is passed on to a library as it is."""
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            raise InputError(
                f"{section}.{key} is unknown to {library}" + (f"; did you mean {close[0]}?" if close else "")
            )


def _check_best(recipe: Recipe) -> None:
    run = recipe.run
    if run.keep_best and (run.best_metric or "val").removeprefix("-").startswith("val"):
        if recipe.data.val is None:
            raise InputError("run.keep_best ranks checkpoints by validation; set data.val, or another run.best_metric")
        if not run.eval_every or run.save_every % run.eval_every:
            raise InputError(
                f"run.keep_best needs each checkpoint validated; make run.save_every={run.save_every} a multiple of "
                f"run.eval_every={run.eval_every}"
            )


def _check_sampling(recipe: Recipe) -> None:
    if recipe.rollout.temperature == 0:
        raise InputError(
            "rollout.temperature=0 makes a group's answers identical and leaves no distribution to train; raise it"
        )
    if recipe.rollout.samples_per_prompt < 2 and recipe.algorithm.compares_within_groups:
        raise InputError(
            f"rollout.samples_per_prompt=1 leaves {recipe.algorithm.name} nothing to compare an answer with; "
            "use 2 or more, or ppo, remax or reinforce_pp"
        )


def _check_critic(recipe: Recipe, critic: CriticConfig) -> None:
    if critic.parallel != recipe.actor.parallel:
        raise InputError("critic.parallel must equal actor.parallel: they share devices, and Megatron's groups")
    _check_token_cap(recipe, "critic", critic)


def _check_token_cap(recipe: Recipe, role: str, config: LearnerConfig) -> None:
    cap, tp = config.max_tokens_per_microbatch, config.parallel.tp
    prompt, response = recipe.data.max_prompt_tokens, recipe.rollout.max_response_tokens
    needed = -(-(prompt + response) // tp) * tp  # a micro-batch is padded to a multiple of tp
    if cap < needed:
        raise InputError(
            f"{role}.max_tokens_per_microbatch={cap} cannot hold the longest sample (data.max_prompt_tokens={prompt} "
            f"+ rollout.max_response_tokens={response}); raise it to {needed}, or lower those limits"
        )


def _check_devices(recipe: Recipe) -> None:
    cluster, parallel = recipe.cluster, recipe.actor.parallel
    group = parallel.tp * parallel.pp
    if cluster.devices % group:
        raise InputError(
            f"actor.parallel.tp={parallel.tp} x pp={parallel.pp} does not divide the {cluster.devices} device(s) of "
            f"cluster.nodes x cluster.devices_per_node; use a multiple of {group} devices"
        )
    if cluster.devices_per_node % recipe.rollout.tp:
        raise InputError(
            f"rollout.tp={recipe.rollout.tp} does not divide cluster.devices_per_node={cluster.devices_per_node}; "
            "engine replicas must fill each node"
        )
