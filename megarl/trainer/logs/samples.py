"""A trajectory as a line of `samples/`: without secrets, and of a bounded size whatever a scorer or tool has said."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megarl.config.references import leaves, with_leaves
from megarl.config.reward import RewardConfig
from megarl.config.secrets import hidden_everywhere, hide, masked
from megarl.data.images.store import ImageStore
from megarl.data.tokenizer import Tokenizer
from megarl.errors import shortened
from megarl.rewards.terms import finite
from megarl.trainer.logs.reward_parts import reward_parts
from megarl.trajectory import Messages, Prompt, Trajectory

MAX_TEXT_CHARS = 200_000  # of a prompt or a response: about 50,000 tokens
MAX_FAILURE_CHARS = 8000
MAX_VALUE_CHARS = 20_000  # of a ground truth or of `extra_info`, which may hold a large test suite
_MAX_LABEL_CHARS = 1000
_SPARE_MESSAGE_CHARS = 20_000  # that messages may have beyond the text that the model read and wrote


def sample_records(batch: Sequence[Trajectory], tokenizer: Tokenizer, reward: RewardConfig) -> list[dict[str, Any]]:
    """Return the trajectories' JSON records for `samples/`, with secrets hidden and long texts shortened."""
    rows = {prompt: _row_fields(prompt, tokenizer) for prompt in {trajectory.prompt for trajectory in batch}}
    return [_record(trajectory, rows[trajectory.prompt], tokenizer, reward) for trajectory in batch]


def mean_advantage(trajectory: Trajectory) -> float | None:
    """Return the mean advantage of a trajectory's sampled tokens, or None if it has none or that is not finite."""
    advantages = trajectory.advantages
    return finite(advantages.mean()) if advantages is not None and len(advantages) else None


def _row_fields(prompt: Prompt, tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "prompt": _stored(tokenizer.decode(prompt.tokens, special=True), MAX_TEXT_CHARS),
        "data_source": _stored(prompt.data_source, _MAX_LABEL_CHARS),
        "ground_truth": _stored_value(prompt.ground_truth),
        "extra_info": masked(_stored_value(prompt.extra_info)),
    }


def _record(trajectory: Trajectory, row: dict[str, Any], tokenizer: Tokenizer, reward: RewardConfig) -> dict[str, Any]:
    response = _stored(tokenizer.decode(trajectory.response), MAX_TEXT_CHARS)
    room = len(row["prompt"]) + len(response) + _SPARE_MESSAGE_CHARS
    return {
        **row,
        "response": response,
        "reward": trajectory.reward,
        "reward_parts": _stored_value(reward_parts(trajectory, reward)),
        "turn_rewards": [turn.reward for turn in trajectory.turns],
        "advantage": mean_advantage(trajectory),
        "finish": trajectory.finish,
        "group": trajectory.group,
        **({"images": [key.name for key in trajectory.images]} if tokenizer.images else {}),
        **({"messages": _stored_messages(trajectory.messages, room)} if trajectory.messages else {}),
        **({"failure": _stored(trajectory.failure, MAX_FAILURE_CHARS)} if trajectory.failure else {}),
    }


def save_thumbnails(folder: Path, batch: Sequence[Trajectory], store: ImageStore) -> None:
    """Give `folder` a small copy of each of the trajectories' images, under its name. Raises OSError."""
    from megarl.data.images.decoding import thumbnail

    folder.mkdir(exist_ok=True)
    for key in {key for trajectory in batch for key in trajectory.images}:
        if not (file := folder / f"{key.name}.jpg").exists() and store.find(key):
            file.write_bytes(thumbnail(store.open(key)))


def _stored(text: str, limit: int) -> str:
    """Hide a text's secrets, and then shorten it. In the other order, a secret that was cut in two would be missed."""
    return shortened(hide(text), limit)


def _stored_messages(messages: Messages, room: int) -> Any:
    stored = _stored_value(messages, room)
    return [{"role": "messages", "content": stored}] if isinstance(stored, str) else stored


def _stored_value(value: Any, room: int = MAX_VALUE_CHARS) -> Any:
    """Return a value as plain JSON, with secrets hidden and the longest texts cut equally to fit `room` characters.

    If its size lies in the number of its values, and not in any text, the result is its JSON as a shortened text.
    """
    plain = hidden_everywhere(json.loads(json.dumps(value, default=str, skipkeys=True), parse_constant=str))
    texts = {place: text for place, text in leaves(plain) if isinstance(text, str)}
    left, limit = room, room
    for index, size in enumerate(sorted(map(len, texts.values()))):
        if size * (len(texts) - index) > left:
            limit = max(left // (len(texts) - index), 100)
            break
        left -= size
    fitted = with_leaves(plain, {place: shortened(text, limit) for place, text in texts.items()})
    whole = json.dumps(fitted, ensure_ascii=False)
    return shortened(whole, room) if len(whole) > 4 * room else fitted
