"""Whether a run that resumes is still the experiment that was saved."""

import fnmatch
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from megarl.config.schema import Recipe
from megarl.errors import InputError
from megarl.trainer.manifest import Experiment, Manifest
from megarl.trajectory import Prompt
from megarl.weights.folder import ModelFolder
from megarl.weights.holders import whole_layout
from megarl.weights.loading import loader

# Keys that choose where and how the work is done, or what is kept of it. Files are compared by their contents.
_HARMLESS = """
    cluster.* *.devices *.parallel *.parallel.* *.max_tokens_per_microbatch *.recompute *.offload
    rollout.tp rollout.memory_fraction
    reward.workers run.dir run.steps run.epochs run.eval_every run.save_* run.keep_* run.best_metric run.time_limit_s
    run.max_restarts run.max_skipped_steps run.max_log_prob_gap model.path critic.path data.train reward.function
"""


def describe_experiment(
    command: str, recipe: Recipe, steps: int, model: ModelFolder, prompts: Iterable[Prompt]
) -> Experiment:
    rows = (prompt.tokens.tobytes() + repr((prompt.data_source, prompt.ground_truth)).encode() for prompt in prompts)
    file, _, name = (recipe.reward.function or "").rpartition(":")
    digests = {
        "model.path": _digest(_model_sample(model)),
        "data.train": _digest(rows),
        "reward.function": _digest([name.encode(), Path(file).read_bytes() if Path(file).is_file() else b""]),
    }
    return Experiment(command=command, steps=steps, recipe=recipe.model_dump(mode="json"), digests=digests)


def check_resumable(saved: Manifest, now: Experiment, folder: Path) -> None:
    """Raises InputError where going on would make no sense."""
    before, advice = saved.experiment, "choose another run.dir"
    if before.command != now.command:
        obstacle = f"`megarl {before.command}`"
    elif before.digests["model.path"] != now.digests["model.path"]:
        obstacle = f"another model (model.path was {before.recipe['model']['path']}, with other weights)"
    elif now.recipe["critic"] and now.command != "sft" and "critic" not in saved.updates:
        obstacle = f"algorithm.name={before.recipe['algorithm']['name']}, which saved no critic"
    elif saved.state.step > now.steps:
        obstacle, advice = f"{saved.state.step} steps, and the recipe has {now.steps}", f"raise run.steps, or {advice}"
    else:
        return
    raise InputError(f"run.dir={folder} holds a run of {obstacle}; {advice}")


def changes(before: Experiment, now: Experiment) -> dict[str, str]:
    """What would alter the experiment, in words, by key."""
    old, new = dict(_flattened(before.recipe)), dict(_flattened(now.recipe))
    found = {
        key: f"{key} was {json.dumps(old[key])} and is now {json.dumps(value)}"
        for key, value in new.items()
        if old.get(key, value) != value and not any(fnmatch.fnmatch(key, pattern) for pattern in _HARMLESS.split())
    }
    for key, digest in now.digests.items():
        if before.digests.get(key, digest) != digest:
            found[key] = f"{key} has other contents"
    decays = any(key.endswith(".optimizer.decay") and value != "constant" for key, value in new.items())
    if decays and before.steps != now.steps:
        found["run.steps"] = (
            f"run.steps was {before.steps} and is now {now.steps}, which moves the learning rate's decay"
        )
    return found


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and not name.endswith("args"):  # `*args` are passed on whole, and have no defaults
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _model_sample(folder: ModelFolder) -> Iterator[bytes]:
    """The shapes, and the start of each tensor of the last layer: the same in either format, and wherever it lies."""
    model, load = folder.architecture, loader(folder)
    yield json.dumps(sorted(model.tensors().items())).encode()
    for name, shape in sorted(model.layer_tensors().items()):
        name, rows = f"model.layers.{model.layers - 1}.{name}", torch.empty(min(8, shape[0]), *shape[1:]).bfloat16()
        load(whole_layout(model, [name]).cropped(name, tuple((0, size) for size in rows.shape)), {name: rows})
        yield rows.view(torch.uint8).numpy().tobytes()


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8) + part)
    return digest.hexdigest()[:32]
