"""Checking whether a resumed run is still the experiment that its checkpoint was saved from."""

import fnmatch
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python
from safetensors import safe_open

from megarl.config.loading import FUNCTION_KEYS, places_of, recipe_keys
from megarl.config.plugins import definition_of
from megarl.config.schema import Recipe
from megarl.config.secrets import hidden_everywhere, masked, may_stand_for
from megarl.errors import InputError
from megarl.learners.learner import LearnerSpec
from megarl.models.architecture import layer_prefix
from megarl.trainer.checkpoints.manifest import Experiment, Manifest
from megarl.trajectory import Ints
from megarl.weights.files.carrying import open_carried
from megarl.weights.files.folder import MergedAdapter, ModelFolder
from megarl.weights.files.loading import loader
from megarl.weights.files.peft_adapter import ADAPTER_FILE
from megarl.weights.layouts.cuts import whole_layout

# Keys that may change on a resume without altering the experiment: they choose where and how the work is done, or what
# is kept of it. Keys that name files are here too, since files are compared by their contents.
_HARMLESS = """
    cluster.* *.devices *.parallel *.parallel.* *.max_tokens_per_microbatch *.recompute *.offload *.adam_on_host
    *.backend *.fsdp_size *.grad_bucket_mib *.deep_ep *.lora.export
    rollout.tp rollout.ep rollout.dp rollout.memory_fraction rollout.max_in_flight reward.workers reward.spread
    run.dir run.steps run.*epochs run.fixed_order
    run.eval_every run.save_* run.keep_* run.best_metric run.time_limit_s run.max_restarts run.max_skipped_steps
    run.max_log_prob_gap run.prometheus* run.wandb* run.mlflow* run.swanlab* run.profile_*
    agent.workers agent.max_episodes agent.endpoint_* agent.verifiers.python
    reward.max_failure_rate reward.outage_wait_s data.image_store data.image_hosts
    reward.judge.max_concurrent reward.judge.requests_per_minute reward.judge.retries reward.judge.api_key_env
    reward.judge.busy_wait_s
    reward.judge.tp reward.judge.memory_fraction model.path critic.path data.train data.*_column data.overlong_prompts
    data.prompt_template data.bad_rows model.chat_template model.megatron_weights teacher.path
"""


def describe_experiment(
    command: str, recipe: Recipe, steps: int, models: Sequence[LearnerSpec], data_digests: Mapping[str, str]
) -> Experiment:
    """Return what a checkpoint records about a run: its recipe, and digests of its models, data and functions.

    `models` begins with the actor.
    """
    model, tree = models[0].architecture, recipe.model_dump(mode="json")
    settings = model.settings_to_digest()
    readers = [spec for spec in models if spec.frozen and spec.role.column and spec.model is not models[0].model]
    digests = {
        **{spec.role.model_key: _digest(_model_sample(spec.model)) for spec in models if spec.role.trained},
        **{f"the {spec.role.name}'s weights": _digest(_model_sample(spec.model)) for spec in readers},
        "the model's settings": _digest([json.dumps([settings, sorted(models[0].model.stop_tokens())]).encode()]),
        **data_digests,
        "model.chat_template": _digest([(models[0].model.tokenizer_changes.chat_template or "").encode()]),
        **{key.partition(".*")[0]: _digest(_functions(tree, key)) for key in FUNCTION_KEYS},
    }
    if model.tower and not model.tower.trained:  # which no checkpoint restores
        digests["model.path's vision tower"] = _digest(_tower_sample(models[0].model))
    return Experiment(command=command, steps=steps, recipe=recipe.without_secrets(), digests=digests)


def tokens_digest(texts: Iterable[Ints]) -> str:
    """Return a digest of sequences of token ids, by which a resumed run notices that its data has changed."""
    return _digest(tokens.tobytes() + b"('', None, {})" for tokens in texts)  # as a prompt with no row is hashed


def check_resumable(saved: Manifest, now: Experiment, folder: Path) -> None:
    """Raise InputError if the run in `folder` cannot go on from this checkpoint as the experiment `now`."""
    advice = "choose another run.dir"
    if saved.experiment.command != now.command:
        problem: str | None = f"`megarl {saved.experiment.command}`"
    elif (problem := model_mismatch(saved, now)) is None and saved.state.step > now.steps:
        problem, advice = f"{saved.state.step} steps, and the recipe has {now.steps}", f"raise run.steps, or {advice}"
    if problem:
        raise InputError(f"run.dir={folder} holds a run of {problem}; {advice}")


def model_mismatch(saved: Manifest, now: Experiment) -> str | None:
    """Describe how a checkpoint's models differ from an experiment's, or return None if they can be loaded into it."""
    before = _comparable(saved.experiment, now)
    if before.digests["model.path"] != now.digests["model.path"]:
        return f"another model (model.path was {before.recipe['model']['path']}, with other weights)"
    if "critic.path" in now.digests and "critic" not in saved.updates:
        return f"algorithm.name={before.recipe['algorithm']['name']}, which saved no critic"
    if "critic.path" in now.digests and before.digests["critic.path"] != now.digests["critic.path"]:
        return f"another critic (critic.path was {before.recipe['critic']['path']}, with other weights)"
    if (trained := _trains_tower(before)) != _trains_tower(now):
        return f"a model whose vision tower was {'' if trained else 'not '}trained (model.freeze and model.images)"
    for role in saved.updates:
        if now.recipe[role] and _adapter(before, role) != _adapter(now, role):
            return f"another {role}.lora ({json.dumps(before.recipe[role].get('lora'))})"
    return None


def changes(before: Experiment, now: Experiment) -> dict[str, str]:
    """Describe, by key, each change since the checkpoint that would alter the experiment. A new secret is no change."""
    before = _comparable(before, now)
    old, new = (dict(_flattened(_without_functions(experiment.recipe))) for experiment in (before, now))
    defaults = {key: field.get_default() for key, field in recipe_keys() if not field.is_required()}
    defaults |= dict.fromkeys(FUNCTION_KEYS)  # as `_without_functions` has them
    old = {key: to_jsonable_python(defaults.get(key)) for key in new} | old  # an older release's recipe lacks keys
    found = {
        key: f"{key} was {json.dumps(old[key])} and is now {json.dumps(value)}"
        for key, value in new.items()
        if old[key] != value and not any(fnmatch.fnmatch(key, pattern) for pattern in _HARMLESS.split())
    }
    for key, digest in now.digests.items():
        if before.digests.get(key, digest) != digest:
            found[key] = f"there is a change in {key}"
    decays = any(key.endswith(".optimizer.decay") and value != "constant" for key, value in new.items())
    warms_up_by_share = any(key.endswith(".warmup_share") and value for key, value in new.items())
    if (decays or warms_up_by_share) and before.steps != now.steps:
        found["run.steps"] = (
            f"run.steps was {before.steps} and is now {now.steps}, which moves the learning rate's decay"
        )
    return found


def _comparable(saved: Experiment, now: Experiment) -> Experiment:
    """Return the saved experiment with its secrets masked as those of `now` are. Older checkpoints hold secrets."""
    recipe = _with_secrets_of(now.recipe, hidden_everywhere(masked(saved.recipe)))
    return saved.model_copy(update={"recipe": recipe})


def _with_secrets_of(now: Any, saved: Any) -> Any:
    """Return `saved`, with the value from `now` wherever a masked secret hides whether the two differ."""
    if isinstance(now, dict) and isinstance(saved, dict):
        return {key: _with_secrets_of(now.get(key), value) for key, value in saved.items()}
    if isinstance(now, list) and isinstance(saved, list):
        return [*map(_with_secrets_of, now, saved), *saved[len(now) :]]
    return now if may_stand_for(now, saved) or may_stand_for(saved, now) else saved


def _trains_tower(experiment: Experiment) -> bool:
    model = experiment.recipe["model"]
    return model.get("images") is True and "vision" not in model["freeze"]


def _adapter(experiment: Experiment, role: str) -> tuple[int, list[str], bool] | None:
    """Return a role's LoRA rank and targets, which decide the shapes in a checkpoint, or None without LoRA."""
    lora = (experiment.recipe[role] or {}).get("lora")
    return (lora["rank"], sorted(set(lora["targets"] or [])), lora.get("experts", False)) if lora else None


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and not name.endswith("args"):  # `*args` are passed on whole, and have no defaults
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _functions(tree: Mapping[str, Any], key: str) -> Iterator[bytes]:
    """Yield the name and the definition of each function that a key gives."""
    for reference in [holder[index] for holder, index in places_of(tree, key)] or [""]:
        yield from (reference.rpartition(":")[2].encode(), definition_of(reference))


def _without_functions(recipe: Mapping[str, Any]) -> Any:
    """Return the recipe without its functions' paths. Their digests stand for them, so that a file may move."""
    tree = json.loads(json.dumps(recipe))
    for key in FUNCTION_KEYS:
        for holder, index in places_of(tree, key):
            holder[index] = None
    return tree


def _tower_sample(folder: ModelFolder) -> Iterator[bytes]:
    """Yield the first elements of sixteen or so tensors from all over a model's vision tower."""
    names = [stored for _, stored in sorted(folder.tower_names.items())]
    with open_carried(folder) as read:
        for name in names[:: max(len(names) // 16, 1)]:
            yield read(name).flatten()[:1024].bfloat16().float().numpy().tobytes()


def _model_sample(folder: ModelFolder) -> Iterator[bytes]:
    """Yield the bytes that identify a model: its shapes, and the first rows of the tensors of its last layer.

    They do not depend on the folder's path or, for a model that was never generic, on its format.
    """
    if folder.adapter:
        yield from _model_sample(folder.adapter.base)
        yield from _adapter_sample(folder.adapter)
        return
    model, load = folder.architecture, loader(folder)
    layout = model.transformers_parameters().layout if model.was_generic else whole_layout(model)
    yield json.dumps(sorted(layout.shapes.items())).encode()
    if model.was_generic and folder.files:  # a generic model's loader would read all of it
        # Models that were trained from one multimodal model differ only in their language models.
        for name in sorted(folder.files.keys() - (folder.carried.keys() if model.multimodal else ()))[-16:]:
            with safe_open(folder.files[name], framework="pt") as stored:
                rows = stored.get_slice(name)[:8] if stored.get_slice(name).get_shape() else torch.empty(0)
                yield rows.float().numpy().tobytes()
        return
    if model.was_generic:
        names = sorted(layout.shapes)[-16:]
    else:
        names = sorted(name for name in layout.shapes if name.startswith(layer_prefix(len(model.layers) - 1)))
    for name in names:
        rows = torch.empty(min(8, layout.shapes[name][0]), *layout.shapes[name][1:]).bfloat16()
        load(layout.cropped(name, tuple((0, size) for size in rows.shape)), {name: rows})
        yield rows.view(torch.uint8).numpy().tobytes()


def _adapter_sample(adapter: MergedAdapter) -> Iterator[bytes]:
    """Yield the bytes that identify an adapter: its scales, and all its weights, since it may change just one layer."""
    yield json.dumps(sorted((name, change.scale) for name, change in adapter.changes.items())).encode()
    with safe_open(adapter.path / ADAPTER_FILE, framework="pt") as stored:
        for name in sorted(stored.keys()):
            yield stored.get_tensor(name).flatten().view(torch.uint8).numpy().tobytes()


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8) + part)
    return digest.hexdigest()[:32]
