"""The sizes of a recipe's models. Those of the shipped recipes are known without the hub."""

from pathlib import Path

from megarl.config.loading import RECIPES
from megarl.config.roles import ROLES
from megarl.config.schema import Recipe
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.models.families import read_architecture
from megarl.weights.files.folder import find_architecture
from megarl.weights.files.json_files import read_json

Models = dict[str, Architecture]  # by role


def recipe_models(recipe: Recipe, offline: bool = True, sft: bool = False) -> Models:
    """Return the architecture of each role's model, or with `sft` only the actor's.

    Raises InputError. With `offline`, the shipped recipes' models need no hub. A real run always reads each model's own
    `config.json`.
    """
    sizes, backend = _known_sizes if offline else find_architecture, recipe.actor.backend
    models = {"actor": sizes(recipe.model.path, "model.path", backend)}
    if sft:
        return models
    if recipe.loads_reference:
        models["reference"] = models["actor"]
    if critic := recipe.critic:
        path, key = (critic.path, "critic.path") if critic.path else (recipe.model.path, "model.path")
        if not critic.path and not models["actor"].layers_are_exact and critic.backend != backend:
            raise InputError(f"Megatron cannot train a critic from {key}={path}; set critic.backend=fsdp")
        models["critic"] = (sizes(path, key, critic.backend) if critic.path else models["actor"]).with_scalar_head()
    for role in ROLES:
        role_path = role.model_path(recipe)
        if role_path is not None and role.name not in models:
            models[role.name] = sizes(role_path, role.model_key, backend)
    return models


def _known_sizes(path: str, key: str, backend: str) -> Architecture:
    shipped = None if Path(path).exists() else read_json(RECIPES / "models.json").get(path)
    return read_architecture(shipped) if shipped else find_architecture(path, key, backend)
