"""The functions that `keys.yaml` names as `rule`, for those of verl's keys whose translation needs code.

Each takes a verl key's value, the key, and a function that reads other verl keys. It returns the recipe key's value, or
None to set nothing. For an entry with no `to`, it returns a mapping of recipe keys to values. To refuse, it raises
ValueError with the reason.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl.config.agent import SINGLE_TURN, TOOL_LOOP
from megarl.config.trackers import TRACKERS
from megarl.config.verl.tool_files import find_import_path, read_interactions, read_tools

Read = Callable[[str], Any]
EACH_EPOCH = "after_each_epoch"  # an interval of the SFT trainer's
_UNLIMITED_TURNS, _UNLIMITED_ROUNDS = 1000, 100
_AS_ADVANTAGE = {"k1": "sampled", "kl": "sampled"}
_AS_LOSS = {"k2": "sampled", "mse": "sampled", **dict.fromkeys(("k3", "low_var_kl", "forward_kl_topk"), "forward_kl")}
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


class Mismatch(ValueError):
    """Two of verl's sizes do not suit each other. This stops a run, but not `megarl verl --print`."""


def at_most_one(clip: float, _key: str, _read: Read) -> float:
    """Cap `clip_ratio_low` at 1. No probability ratio is below 0, so a larger value would clip nothing more."""
    return min(clip, 1.0)


def aggregation(mode: str, _key: str, read: Read) -> str:
    """Translate `loss_agg_mode`, which verl's SAPO and GMPO do not read."""
    return "sequence" if read("ACTOR.policy_loss.loss_mode") in ("sapo", "geo_mean") else mode


def covariance_band(lowest: float, _key: str, read: Read) -> list[float]:
    return [lowest, read("ACTOR.policy_loss.clip_cov_ub")]


def dro_beta(beta: float, _key: str, _read: Read) -> float:
    if beta <= 0:
        raise ValueError("the dro loss needs it above 0")
    return beta


def reward_parts(names: list[str], _key: str, read: Read) -> dict[str, float]:
    """Pair GDPO's reward keys with their weights."""
    weights = read("algorithm.gdpo_reward_weights") or [1.0] * len(names)
    if not isinstance(names, list) or len(weights) != len(names):
        raise ValueError("it must be a list, with as many members as algorithm.gdpo_reward_weights")
    return dict(zip(names, weights, strict=True))


def teachers(enabled: bool, _key: str, read: Read) -> dict[str, Any]:
    """Translate `distillation.teacher_models`. A single teacher takes all rows, whatever its `key`."""
    models = read("teachers") if enabled else {}
    if len(models) > 1:  # verl then drops the entry that its own config has
        models.pop("teacher_model", None)
    if enabled and not models:
        raise ValueError("it needs distillation.teacher_models.teacher_model.model_path")
    if not models:
        return {}
    unscaled = {"teacher.temperature": 1.0}  # whatever the student samples at
    if len(models) == 1:
        return unscaled | {"teacher.path": next(iter(models.values()))["model_path"]}
    if not all(model.get("key") for model in models.values()):
        raise ValueError("each of several teachers needs a `key`, which is the data source of its rows")
    return unscaled | {"teacher.by_source": {model["key"]: model["model_path"] for model in models.values()}}


def divergence(mode: str, _key: str, read: Read) -> str:
    """Return the divergence whose gradient is the expected gradient of verl's distillation loss.

    Differentiated directly, k3 gives the forward KL's, and k2 the reverse KL's.
    """
    choices = _AS_ADVANTAGE if read("DISTILLATION.use_policy_gradient") else _AS_LOSS
    if mode not in choices:
        raise ValueError(f"with this use_policy_gradient, that is not offered; use {' or '.join(choices)}")
    return choices[mode]


def megatron_weights(enabled: bool, _key: str, read: Read) -> dict[str, Any]:
    if enabled and not read("ACTOR.megatron.dist_checkpointing_path"):
        raise ValueError("it needs dist_checkpointing_path")
    return {"model.megatron_weights": read("ACTOR.megatron.dist_checkpointing_path")} if enabled else {}


def the_actors_weights(path: str, _key: str, read: Read) -> dict[str, Any]:
    """Check that the reference or the critic starts from the actor's Megatron checkpoint. It sets nothing."""
    if path != read("ACTOR.megatron.dist_checkpointing_path") or not read("ACTOR.megatron.use_dist_checkpointing"):
        raise ValueError("it must be the actor's; give another model as a folder that has its config and tokenizer")
    return {}


def other_model(path: str, _key: str, read: Read) -> str | None:
    return None if path == read("MODEL.path") else path


def images(column: str, key: str, read: Read) -> dict[str, Any]:
    """Translate `data.image_key`. A command that gives it is for a vision model, whose tower verl trains by default."""
    named = {} if column == "images" else {"data.image_column": column}
    return named | frozen_tower(bool(read("ACTOR.freeze_vision_tower")), key, read)


def frozen_tower(frozen: bool, _key: str, read: Read) -> dict[str, Any]:
    has_adapter = read("MODEL.lora_rank") or read("MODEL.lora.rank")
    return {} if frozen or has_adapter else {"model.freeze": []}


def updates(mini_batch: int, _key: str, read: Read) -> int:
    """Convert `ppo_mini_batch_size` to the number of updates per step. Both of verl's batch sizes count prompts."""
    if (batch := read("data.train_batch_size")) % mini_batch:
        raise Mismatch(f"it must divide data.train_batch_size={batch}")
    return int(batch // mini_batch)


def sampling_rounds(batches: int, _key: str, read: Read) -> int:
    """Convert DAPO's `max_num_gen_batches` to `algorithm.max_sampling_rounds`. In verl, 0 means no limit."""
    size = read("data.train_batch_size")
    return (
        max(math.ceil(batches * (read("data.gen_batch_size") or size) / size), 2) if batches > 0 else _UNLIMITED_ROUNDS
    )


def drawn_at_once(prompts: int, _key: str, read: Read) -> dict[str, Any]:
    """Check `data.gen_batch_size`, which may differ from the training batch only when groups are filtered."""
    if prompts != read("data.train_batch_size") and not read("algorithm.filter_groups.enable"):
        raise Mismatch("without algorithm.filter_groups, it must equal data.train_batch_size")
    return {}


def holds_every_sample(tokens: int, _key: str, read: Read) -> dict[str, Any]:
    """Check that the rollout's `max_model_len` has room for the longest prompt and response. It sets nothing."""
    if tokens < (longest := read("data.max_prompt_length") + read("data.max_response_length")):
        raise Mismatch(f"it would cut answers to long prompts; remove it, or make it {longest}")
    return {}


def epochs(count: int, _key: str, read: Read) -> dict[str, Any]:
    """Translate `trainer.total_epochs`. With `total_training_steps` too, it is a cap: verl stops at the earlier."""
    return {"run.max_epochs" if read("trainer.total_training_steps") else "run.epochs": count}


def interval(steps: Any, _key: str, _read: Read) -> int | None:
    """Translate `test_freq` or `save_freq`. For "never", verl has -1 and megarl has 0."""
    return None if steps == EACH_EPOCH else int(max(steps, 0))


def truncated_weights(threshold: Any, _key: str, _read: Read) -> dict[str, Any]:
    """Translate the rollout correction's threshold into truncated importance weights."""
    if "_" in str(threshold):
        raise ValueError("a band of weights is not offered; see algorithm.correction=mask")
    return {"algorithm.correction": "truncate", "algorithm.correction_limit": threshold}


def overlong_penalty(buffer: int, _key: str, read: Read) -> dict[str, Any]:
    """Translate DAPO's overlong buffer, keeping the penalty's start and slope.

    verl's ramp ends at `max_resp_len`, and megarl's at the real limit on a response, `data.max_response_length`.
    """
    limit = read("data.max_response_length")
    if (tokens := limit - (read("reward.reward_kwargs.max_resp_len") or limit) + buffer) <= 0:
        return {}
    factor = read("reward.reward_kwargs.overlong_buffer_cfg.penalty_factor") * tokens / buffer
    return {"algorithm.overlong_penalty": factor, "algorithm.overlong_tokens": tokens} if factor else {}


def replica_size(tp: int, _key: str, read: Read) -> int:
    """Return the devices in one engine replica: verl's rollout TP size times its data-parallel size."""
    return 1 if read("ROLLOUT.name") == "hf" else tp * int(read("ROLLOUT.data_parallel_size") or 1)


def if_pipelined(value: int, _key: str, read: Read) -> int | None:
    """Pass on a pipeline setting only if the actor has more than one pipeline stage."""
    return value if value and read("ACTOR.megatron.pipeline_model_parallel_size") > 1 else None


def token_cap(per_device: int, _key: str, read: Read) -> int:
    """Convert `ppo_max_token_len_per_gpu` to megarl's cap on the tokens in a micro-batch.

    megarl's cap counts over all ranks that share a sequence, and must hold the longest sample under any layout.
    """
    return _holding(per_device, read("data.max_prompt_length") + read("data.max_response_length"), read)


def sft_token_cap(per_device: int, _key: str, read: Read) -> int:
    return _holding(per_device, read("data.max_length"), read)


def _holding(per_device: int, longest: int, read: Read) -> int:
    sharing = max(read(f"ACTOR.{key}_parallel_size") or 1 for key in ("ulysses_sequence", "megatron.context"))
    return int(max(per_device * sharing, -(-longest // 384) * 384))


def recomputation(enabled: bool, _key: str, read: Read) -> str | None:
    """Translate `enable_gradient_checkpointing`. Under Megatron it is ignored, since verl has another key there."""
    return (
        "full"
        if enabled and "megatron" not in map(read, ("model_engine", "ACTOR.strategy", "ACTOR.megatron"))
        else None
    )


def lora_targets(names: Any, _key: str, _read: Read) -> list[str] | None:
    """Translate LoRA's `target_modules`. Megatron's fused layers become their parts, each with its own adapter."""
    if names == "all-linear" or set(names) == _MEGATRON_LAYERS.keys():
        return None
    return [
        part for name in ([names] if isinstance(names, str) else names) for part in _MEGATRON_LAYERS.get(name, [name])
    ]


def share_of_lr(share: float, key: str, read: Read) -> float | None:
    """Convert `min_lr_ratio` to an absolute minimum learning rate."""
    return share * float(read(key.replace("min_lr_ratio", "lr"))) or None


def critic_warmup(first_step: int, _key: str, read: Read) -> int | None:
    """Convert `trainer.critic_warmup`, the first step (from 1) in which the actor learns, to a count of steps."""
    if first_step > 1 and read("algorithm.adv_estimator") != "gae":
        raise ValueError("there is no critic, so those steps would train nothing")
    return first_step - 1 if first_step > 1 else None


def reward_function(path: str, _key: str, read: Read) -> str:
    """Convert `custom_reward_function`'s path and name to `FILE.py:NAME`."""
    name = read("reward.custom_reward_function.name")
    if path.startswith("pkg://"):
        return find_import_path(f"{path.removeprefix('pkg://').replace('/', '.')}.{name}", Path())
    return f"{path.removeprefix('file://')}:{name}"


def tools(path: str, _key: str, _read: Read) -> list[dict[str, Any]]:
    return read_tools(Path(path).expanduser())


def interactions(path: str, _key: str, _read: Read) -> list[dict[str, Any]]:
    return read_interactions(Path(path).expanduser())


def episodes(loop: str, _key: str, read: Read) -> dict[str, Any]:
    """Translate verl's multi-turn settings into the agent loop and its limit on turns.

    `reward.turn_weight` is 0, since verl adds no turn's reward to the score but hands them to the reward function.
    """
    assistant, user = (
        read(f"ROLLOUT.multi_turn.max_{role}_turns") or _UNLIMITED_TURNS for role in ("assistant", "user")
    )
    if loop == "unset":
        loop = TOOL_LOOP if read("ROLLOUT.multi_turn.enable") else SINGLE_TURN
    return {"agent.loop": loop, "agent.max_turns": min(assistant, user + 1), "reward.turn_weight": 0.0}


def loggers(names: Any, _key: str, read: Read) -> dict[str, dict[str, str]]:
    """Return the settings of each experiment tracker that `trainer.logger` lists."""
    listed = [names] if isinstance(names, str) else names
    return {
        f"run.{name}": {"project": str(read("trainer.project_name")), "name": str(read("trainer.experiment_name"))}
        for name in TRACKERS
        if name in listed
    }
