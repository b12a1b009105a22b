"""The sizes of a recipe's models. Those of the shipped recipes are known without the hub."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from megarl.config.loading import RECIPES
from megarl.config.placement import learner_config
from megarl.config.roles import ROLES, role_named, teacher_roles
from megarl.config.schema import Recipe
from megarl.errors import InputError, located
from megarl.models.architecture import Architecture
from megarl.models.families import read_architecture
from megarl.models.language_model import language_config, with_changes
from megarl.models.overrides import with_rope_in_place
from megarl.weights.files.folder import fetch_config, find_architecture
from megarl.weights.files.json_files import read_json

Models = dict[str, Architecture]  # by role


def recipe_models(recipe: Recipe, offline: bool = True, sft: bool = False) -> Models:
    """Return the architecture of each role's model, or with `sft` only the actor's and any that DPO refers to.

    Raises InputError. With `offline`, the shipped recipes' models need no hub. A real run always reads each model's own
    `config.json`.
    """
    models = _language_models(recipe, _known_sizes if offline else find_architecture, sft)
    if not recipe.model.takes_images:
        return models
    # The other roles read the actor's tokens. A reward model and a judge get text, with tokenizers of their own.
    seeing = [role for role in models if not role_named(role).gives_rewards]
    return models | {role: with_its_tower(recipe, role, models[role], offline) for role in seeing}


def with_its_tower(recipe: Recipe, role: str, model: Architecture, offline: bool = False) -> Architecture:
    """Return a role's model with its vision tower, if the run has images. Raises InputError."""
    if not recipe.model.takes_images:
        return model
    from megarl.weights.hf_tower import with_tower  # which imports torch

    named = role_named(role)
    path, key = (given, named.model_key) if (given := named.model_path(recipe)) else (recipe.model.path, "model.path")
    config = (shipped_config(path) if offline else None) or read_json(fetch_config(path, key) / "config.json")
    with located(f"{key}={path}"):
        return with_tower(model, config, recipe.model.trains_tower and named.trained)


def _language_models(recipe: Recipe, sizes: Callable[..., Architecture], sft: bool) -> Models:
    backend = recipe.actor.backend
    models = {"actor": sizes(recipe.model.path, "model.path", backend, recipe.model.override_config)}
    if recipe.loads_reference and (recipe.dpo or not sft):
        path, its_backend = recipe.reference.path, learner_config(recipe, "reference").backend
        if not path and not models["actor"].layers_are_exact and its_backend != backend:
            raise InputError(f"Megatron cannot run model.path={recipe.model.path}; set reference.backend=fsdp")
        models["reference"] = sizes(path, "reference.path", its_backend) if path else models["actor"]
    if sft:
        return models
    if critic := recipe.critic:
        path, key = (critic.path, "critic.path") if critic.path else (recipe.model.path, "model.path")
        if not critic.path and not models["actor"].layers_are_exact and critic.backend != backend:
            raise InputError(f"Megatron cannot train a critic from {key}={path}; set critic.backend=fsdp")
        models["critic"] = (sizes(path, key, critic.backend) if critic.path else models["actor"]).with_scalar_head()
    for role in (*ROLES, *teacher_roles(recipe)):
        role_path = role.model_path(recipe)
        if role_path is not None and role.name not in models:
            models[role.name] = sizes(role_path, role.model_key, learner_config(recipe, role.name).backend)
    return models


def _known_sizes(path: str, key: str, backend: str, overrides: Mapping[str, Any] | None = None) -> Architecture:
    if not (shipped := shipped_config(path)):
        return find_architecture(path, key, backend, overrides)
    return read_architecture(with_changes(shipped, with_rope_in_place(language_config(shipped), overrides or {})))


def shipped_config(path: str) -> dict[str, Any] | None:
    """Return a hub model's `config.json` from `yaml/models.json`, which needs no network, or None if it is absent."""
    return None if Path(path).exists() else read_json(RECIPES / "models.json").get(path)
