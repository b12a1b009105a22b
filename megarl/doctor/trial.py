"""The trial recipe: a user's recipe with miniature models, made-up data, and the devices at hand."""

import json
import math
import random
import shutil
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from megarl.config.algorithm import COVARIANCE_LOSSES, AlgorithmConfig
from megarl.config.checks import Command
from megarl.config.loading import build_recipe
from megarl.config.placement import parallel_of
from megarl.config.roles import WITH_DEVICES
from megarl.config.schema import Recipe
from megarl.config.secrets import masked
from megarl.doctor import scorers
from megarl.doctor.miniature import read_config, save_miniature, shrunk_config
from megarl.doctor.scaling import DeviceCounts, scaled_down
from megarl.models.architecture import Architecture
from megarl.models.miniature import Cuts
from megarl.planner.layouts import suggesting_layouts
from megarl.planner.validation import check_models
from megarl.weights.files.durable import replace_text
from megarl.weights.files.folder import find_architecture

STEPS = 2  # before the trial is stopped and resumed
_SAMPLES_PER_PROMPT = 4
_MIN_PROMPTS = 8
_PROMPT_TOKENS, _RESPONSE_TOKENS = 160, 24  # the longest sequences reach past flash attention's block of 128
_MICRO_BATCH_TOKENS = 384
_NEGLIGIBLE_DISTILLATION = 1e-20  # the teacher's passes all run, and leave the gradient as it is
# The balancing loss is computed, but transformers' gradient has no such term, so it must not show.
_NEGLIGIBLE_AUX_LOSS = 1e-12
_KEPT_ALGORITHM_KEYS = {
    *("kl_coef", "kl_in", "kl_estimator", "entropy_coef", "routing_replay", "distill_coef", "divergence"),
    *("correction", "correction_level", "correction_limit"),
}
# Left to fill its share of a GPU, an engine would keep books on a hundred million of a miniature's tokens.
_CACHE_LIMITS = {"sglang": {"max_total_tokens": 1 << 16}, "vllm": {"num_gpu_blocks_override": 1 << 12}}


def write_trial(
    recipe: Recipe, command: Command, device: str, at_hand: DeviceCounts, folder: Path, notice: Callable[[str], None]
) -> Path:
    """Write the models, the data and the recipe of the trial into `folder`, and return the recipe's file.

    Raises InputError if the user's own layout does not fit the real model.
    """
    config, real = read_config(
        recipe.model.path, "model.path", recipe.actor.backend, notice, recipe.model.override_config
    )
    if command == "train" and _has_stand_in(recipe.algorithm):
        notice("Not tried: the recipe's advantage and loss, for which plain ones stand in")
    if command == "train" and (recipe.teacher.paths or recipe.reference.path):
        notice("Not tried: teacher.path and reference.path, for which the actor's miniature stands in")
    if command == "train" and recipe.rollout.quantization:
        notice("Not tried: rollout.quantization, whose rounding would hide the faults that the trial looks for")
    with suggesting_layouts(with_engines=command == "train"):
        check_models(recipe, {"actor": real}, with_engines=command == "train")
    scaled = scaled_down(build_recipe(_essentials(recipe, command), command), at_hand, command)
    save_miniature(shrunk_config(config, real, cuts_of(scaled)), folder / "model")
    miniature = find_architecture(str(folder / "model"), backend=recipe.actor.backend)

    tree = scaled.model_dump(mode="json")
    tree["model"] |= {"path": str(folder / "model"), "chat_template": None}  # the miniature has a tokenizer of its own
    tree["cluster"]["device"] = device
    tree["run"] |= {"dir": str(folder / "run"), "steps": STEPS, "save_every": 1, "keep_checkpoints": STEPS + 1}
    tree["run"] |= {"prompts_per_step": max(_MIN_PROMPTS, scaled.cluster.devices), "max_restarts": 0}
    prompt_tokens = min(_PROMPT_TOKENS, miniature.context // 2)
    response_tokens = min(_RESPONSE_TOKENS, miniature.context // 4)
    _write_rows(folder / "rows.jsonl", tree["run"]["prompts_per_step"], prompt_tokens, response_tokens)
    tree["data"] = {"train": str(folder / "rows.jsonl")}
    for role in ("actor", "critic"):
        if tree[role] is not None:
            _set_learner(tree[role], miniature, parallel_of(scaled, role).row_multiple)
    if command == "train":
        tree["data"]["max_prompt_tokens"] = prompt_tokens
        tree["rollout"] |= {"samples_per_prompt": _SAMPLES_PER_PROMPT, "max_response_tokens": response_tokens}
        if device == "cuda":
            limit = _CACHE_LIMITS.get(scaled.rollout.engine_on(device), {})
            tree["rollout"]["engine_args"] = limit | tree["rollout"]["engine_args"]
        # The doctor judges the gap itself, once it knows whether the trainer is right.
        tree["run"] |= {"save_rollouts": True, "max_log_prob_gap": 1e9}
        _set_other_models(tree, scaled, folder, notice)
    file = folder / "recipe.yaml"
    replace_text(file, yaml.safe_dump(masked(tree)), private=True)
    return file


def _essentials(recipe: Recipe, command: Command) -> dict[str, Any]:
    """Return the recipe's settings without its data, agents, loggers and schedule."""
    given = recipe.model_dump()
    tree = {section: given[section] for section in ("model", "actor", "cluster")}
    tree["model"] |= {"override_config": {}, "megatron_weights": None}  # the miniature is made with the overrides
    tree["model"] |= {"images": False, "freeze": ["vision"], "image_processor_args": {}}  # it is of the language model
    tree |= {"data": {"train": "rows.jsonl", "max_prompt_tokens": 1}, "run": {"max_skipped_steps": 1}}
    if command == "sft":
        return tree
    tree |= {section: given[section] for section in ("algorithm", "rollout", "critic", "reference", "teacher")}
    if _has_stand_in(recipe.algorithm):
        kept = recipe.algorithm.model_dump(include=_KEPT_ALGORITHM_KEYS)
        tree["algorithm"] = AlgorithmConfig(advantage="gae" if recipe.critic else "grpo", **kept).model_dump()
    tree["algorithm"]["distill_coef"] = min(recipe.algorithm.distill_coef, _NEGLIGIBLE_DISTILLATION)
    tree["rollout"] |= {"stop": [], "val": {}, "extra_prompts": 0}  # the checks need samples of the current weights
    tree["rollout"]["quantization"] = None
    tree["algorithm"]["overlong_tokens"] = None
    tree["reward"] = {key: given["reward"][key] for key in ("model", "devices", "parallel", "offload")}
    if (judge := recipe.reward.judge) and judge.url is None:
        tree["reward"]["judge"] = judge.model_dump(include={"model", "tp", "devices", "memory_fraction"})
    return tree


def _has_stand_in(config: AlgorithmConfig) -> bool:
    """Return whether an algorithm reads more than the trial's rewards and the reference model's log-probs give."""
    return config.advantage in ("none", "otb", "gdpo") or config.loss in COVARIANCE_LOSSES


def cuts_of(recipe: Recipe) -> Cuts:
    roles = [role for role in ("actor", *WITH_DEVICES) if getattr(recipe, role) is not None]
    learners = [parallel_of(recipe, role) for role in roles]
    judge_tp = recipe.reward.judge.tp if recipe.reward.judge else 1
    return Cuts(
        chunks=max(parallel.pp * min(parallel.vpp, 2) for parallel in learners),
        tp=math.lcm(recipe.rollout.tp, judge_tp, *(parallel.tp for parallel in learners)),
        attention_tp=math.lcm(
            recipe.rollout.tp // recipe.rollout.dp, judge_tp, *(parallel.tp for parallel in learners)
        ),
        cp=math.lcm(*(parallel.cp for parallel in learners)),
        ep=math.lcm(recipe.rollout.ep, *(parallel.ep for parallel in learners)),
    )


def _set_learner(section: dict[str, Any], miniature: Architecture, row_multiple: int) -> None:
    # A step moves each weight by about the rate. This one changes the log-probs by far more than bfloat16 rounds them,
    # so that an engine that missed an update shows. Without clipping, Adam's first moment holds the gradient itself,
    # and with these betas one step's share of either moment can be taken out again without cancellation.
    section["optimizer"] = {"lr": 0.5 / miniature.hidden, "betas": [0.5, 0.5], "weight_decay": 0, "max_grad_norm": None}
    section["max_tokens_per_microbatch"] = math.lcm(_MICRO_BATCH_TOKENS, row_multiple)
    section["aux_loss_coef"] = min(section["aux_loss_coef"], _NEGLIGIBLE_AUX_LOSS)
    _set_pipeline(section["parallel"])
    if section["lora"]:
        section["lora"]["export"] = "merged"


def _set_pipeline(parallel: dict[str, Any]) -> None:
    parallel |= {"vpp": min(parallel["vpp"], 2), "first_layers": None, "last_layers": None}


def _set_other_models(tree: dict[str, Any], recipe: Recipe, folder: Path, notice: Callable[[str], None]) -> None:
    def miniature(path: str, key: str, backend: str) -> str:
        config, real = read_config(path, key, backend, notice)
        config = shrunk_config(config, real, cuts_of(recipe))
        if key == "critic.path":  # it reads the actor's tokens
            config["vocab_size"] = find_architecture(tree["model"]["path"], backend=recipe.actor.backend).vocab
        save_miniature(config, folder / key, classifier=key == "reward.model")
        return str(folder / key)

    reward, scorers_file = tree["reward"], shutil.copy(scorers.__file__, folder)
    reward |= {"function": f"{scorers_file}:reward", "workers": 1}
    if recipe.critic is not None:
        tree["critic"]["warmup_steps"] = 0
        if recipe.critic.path:
            tree["critic"]["path"] = miniature(recipe.critic.path, "critic.path", recipe.critic.backend)
    if recipe.reward.model:
        reward["model"] = miniature(recipe.reward.model, "reward.model", recipe.actor.backend)
    if recipe.reward.judge:
        reward["judge"]["model"] = miniature(recipe.reward.judge.model, "reward.judge.model", recipe.actor.backend)
        reward["judge"] |= {"prompt": "judge {answer}", "max_tokens": 4, "parse": f"{scorers_file}:verdict"}
    for role in ("reference", "teacher"):
        if tree[role]["path"] or tree[role].get("by_source"):
            tree[role] |= {"path": tree["model"]["path"]} | ({"by_source": {}} if role == "teacher" else {})
    for role in ("reference", "teacher", "reward"):
        if tree[role]["parallel"]:
            _set_pipeline(tree[role]["parallel"])


def _write_rows(file: Path, count: int, prompt_tokens: int, response_tokens: int) -> None:
    """Write the trial's data: rows of many lengths, of random letters that are one token each."""
    letters = random.Random(0)

    def text(length: int) -> str:
        return "".join(letters.choices(string.ascii_lowercase, k=length))

    lengths = [1 + (prompt_tokens - 2) * row // (count - 1) for row in range(count)]
    rows = [{"prompt": text(length), "answer": text(response_tokens - 1)} for length in lengths]
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
