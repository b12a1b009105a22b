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
from megarl.config.verl.tool_files import find_import_path, read_interactions, read_tools

Read = Callable[[str], Any]
_UNLIMITED_TURNS, _UNLIMITED_ROUNDS = 1000, 100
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


def interval(steps: int, _key: str, _read: Read) -> int:
    """Translate `test_freq` or `save_freq`. For "never", verl has -1 and megarl has 0."""
    return max(steps, 0)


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
    sharing = max(read(f"ACTOR.{key}_parallel_size") or 1 for key in ("ulysses_sequence", "megatron.context"))
    longest = read("data.max_prompt_length") + read("data.max_response_length")
    return int(max(per_device * sharing, -(-longest // 384) * 384))


def recomputation(enabled: bool, _key: str, read: Read) -> str | None:
    """Translate `enable_gradient_checkpointing`. Under Megatron it is ignored, since verl has another key there."""
    return "full" if enabled and "megatron" not in (read("model_engine"), read("ACTOR.strategy")) else None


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


def loggers(names: Any, _key: str, read: Read) -> dict[str, str] | None:
    """Return the `run.wandb` settings if `trainer.logger` lists wandb, and otherwise None."""
    if "wandb" not in ([names] if isinstance(names, str) else names):
        return None
    return {"project": str(read("trainer.project_name")), "name": str(read("trainer.experiment_name"))}
