"""The few translations that need arithmetic. Each takes a key's value, the key, and a way to read the others.

It returns the recipe key's value, or None to set nothing. An entry with no `to` gets a mapping of recipe keys.
It raises ValueError, with the reason, to refuse.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl.config.agent import SINGLE_TURN, TOOL_LOOP
from megarl.config.verl.tool_files import find_reference, read_interactions, read_tools

Read = Callable[[str], Any]
_UNLIMITED_TURNS, _UNLIMITED_ROUNDS = 1000, 100
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


class Mismatch(ValueError):
    """Sizes that do not suit each other. They stop a run, and not the printing of its recipe."""


def at_most_one(clip: float, _key: str, _read: Read) -> float:
    """No ratio is below 0, so more clips no more."""
    return min(clip, 1.0)


def updates(mini_batch: int, _key: str, read: Read) -> int:
    """Both sizes count prompts."""
    if (batch := read("data.train_batch_size")) % mini_batch:
        raise Mismatch(f"it must divide data.train_batch_size={batch}")
    return int(batch // mini_batch)


def sampling_rounds(batches: int, _key: str, read: Read) -> int:
    size = read("data.train_batch_size")
    return (
        max(math.ceil(batches * (read("data.gen_batch_size") or size) / size), 2) if batches > 0 else _UNLIMITED_ROUNDS
    )


def drawn_at_once(prompts: int, _key: str, read: Read) -> dict[str, Any]:
    if prompts != read("data.train_batch_size") and not read("algorithm.filter_groups.enable"):
        raise Mismatch("without algorithm.filter_groups, it must equal data.train_batch_size")
    return {}


def holds_every_sample(tokens: int, _key: str, read: Read) -> dict[str, Any]:
    if tokens < (longest := read("data.max_prompt_length") + read("data.max_response_length")):
        raise Mismatch(f"it would cut answers to long prompts; remove it, or make it {longest}")
    return {}


def epochs(count: int, _key: str, read: Read) -> dict[str, Any]:
    """Given both, verl stops at the earlier."""
    return {"run.max_epochs" if read("trainer.total_training_steps") else "run.epochs": count}


def interval(steps: int, _key: str, _read: Read) -> int:
    return max(steps, 0)


def truncated_weights(threshold: Any, _key: str, _read: Read) -> dict[str, Any]:
    if "_" in str(threshold):
        raise ValueError("a band of weights is not offered; see algorithm.correction=mask")
    return {"algorithm.correction": "truncate", "algorithm.correction_limit": threshold}


def overlong_penalty(buffer: int, _key: str, read: Read) -> dict[str, Any]:
    """The same line, from where it starts to the limit that answers really have."""
    limit = read("data.max_response_length")
    if (tokens := limit - (read("reward.reward_kwargs.max_resp_len") or limit) + buffer) <= 0:
        return {}
    factor = read("reward.reward_kwargs.overlong_buffer_cfg.penalty_factor") * tokens / buffer
    return {"algorithm.overlong_penalty": factor, "algorithm.overlong_tokens": tokens} if factor else {}


def replica_size(tp: int, _key: str, read: Read) -> int:
    return 1 if read("ROLLOUT.name") == "hf" else tp * int(read("ROLLOUT.data_parallel_size") or 1)


def if_pipelined(value: int, _key: str, read: Read) -> int | None:
    return value if value and read("ACTOR.megatron.pipeline_model_parallel_size") > 1 else None


def token_cap(per_device: int, _key: str, read: Read) -> int:
    """It counts over the ranks that share a sequence, and holds the longest sample under any layout."""
    sharing = max(read(f"ACTOR.{key}_parallel_size") or 1 for key in ("ulysses_sequence", "megatron.context"))
    longest = read("data.max_prompt_length") + read("data.max_response_length")
    return int(max(per_device * sharing, -(-longest // 384) * 384))


def recomputation(enabled: bool, _key: str, read: Read) -> str | None:
    """verl's Megatron has another key for it."""
    return "full" if enabled and "megatron" not in (read("model_engine"), read("ACTOR.strategy")) else None


def lora_targets(names: Any, _key: str, _read: Read) -> list[str] | None:
    """Megatron's fused layers become their parts, each with an adapter of its own."""
    if names == "all-linear" or set(names) == _MEGATRON_LAYERS.keys():
        return None
    return [
        part for name in ([names] if isinstance(names, str) else names) for part in _MEGATRON_LAYERS.get(name, [name])
    ]


def share_of_lr(share: float, key: str, read: Read) -> float | None:
    return share * float(read(key.replace("min_lr_ratio", "lr"))) or None


def critic_warmup(first_step: int, _key: str, read: Read) -> int | None:
    """verl's number is the first step, counted from 1, in which the actor learns."""
    if first_step > 1 and read("algorithm.adv_estimator") != "gae":
        raise ValueError("there is no critic, so those steps would train nothing")
    return first_step - 1 if first_step > 1 else None


def reward_function(path: str, _key: str, read: Read) -> str:
    name = read("reward.custom_reward_function.name")
    if path.startswith("pkg://"):
        return find_reference(f"{path.removeprefix('pkg://').replace('/', '.')}.{name}", Path())
    return f"{path.removeprefix('file://')}:{name}"


def tools(path: str, _key: str, _read: Read) -> list[dict[str, Any]]:
    return read_tools(Path(path).expanduser())


def interactions(path: str, _key: str, _read: Read) -> list[dict[str, Any]]:
    return read_interactions(Path(path).expanduser())


def episodes(loop: str, _key: str, read: Read) -> dict[str, Any]:
    """verl adds no turn's reward to the score. It hands them to the reward function."""
    assistant, user = (
        read(f"ROLLOUT.multi_turn.max_{role}_turns") or _UNLIMITED_TURNS for role in ("assistant", "user")
    )
    loop = loop if loop != "unset" else TOOL_LOOP if read("ROLLOUT.multi_turn.enable") else SINGLE_TURN
    return {"agent.loop": loop, "agent.max_turns": min(assistant, user + 1), "reward.turn_weight": 0.0}


def loggers(names: Any, _key: str, read: Read) -> dict[str, str] | None:
    if "wandb" not in ([names] if isinstance(names, str) else names):
        return None
    return {"project": str(read("trainer.project_name")), "name": str(read("trainer.experiment_name"))}
