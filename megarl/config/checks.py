"""Contradictions between the sections of a recipe. They need no model, data or device to find."""

import difflib
from collections.abc import Collection, Iterable

from megarl.config.schema import Recipe
from megarl.errors import InputError


def check_recipe(recipe: Recipe) -> None:
    _check_sampling(recipe)
    _check_token_cap(recipe)
    _check_devices(recipe)


def check_keys(section: str, given: Iterable[str], known: Collection[str], library: str) -> None:
    """For a section that is passed on to a library as it is."""
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            raise InputError(
                f"{section}.{key} is unknown to {library}" + (f"; did you mean {close[0]}?" if close else "")
            )


def _check_sampling(recipe: Recipe) -> None:
    if recipe.rollout.temperature == 0:
        raise InputError("rollout.temperature=0 makes a group's answers identical, so nothing is learned; raise it")
    if recipe.rollout.samples_per_prompt < 2:
        raise InputError("rollout.samples_per_prompt=1 leaves GRPO nothing to compare an answer with; use 2 or more")


def _check_token_cap(recipe: Recipe) -> None:
    cap, tp = recipe.actor.max_tokens_per_microbatch, recipe.actor.parallel.tp
    prompt, response = recipe.data.max_prompt_tokens, recipe.rollout.max_response_tokens
    needed = -(-(prompt + response) // tp) * tp  # a micro-batch is padded to a multiple of tp
    if cap < needed:
        raise InputError(
            f"actor.max_tokens_per_microbatch={cap} cannot hold the longest sample (data.max_prompt_tokens={prompt} "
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
