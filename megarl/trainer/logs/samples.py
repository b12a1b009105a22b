"""A trajectory as a line of `samples/`: without secrets, and of a bounded size whatever a scorer or tool has said."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megarl.config.references import leaves, with_leaves
from megarl.config.secrets import hidden_everywhere, hide
from megarl.data.images.store import ImageStore
from megarl.data.tokenizer import Tokenizer
from megarl.errors import shortened
from megarl.trajectory import Messages, Trajectory

MAX_TEXT_CHARS = 200_000  # of a prompt or a response: about 50,000 tokens
MAX_FAILURE_CHARS = 8000
_MAX_LABEL_CHARS = 1000
_SPARE_MESSAGE_CHARS = 20_000  # that messages may have beyond the text that the model read and wrote


def sample_record(trajectory: Trajectory, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the JSON record of a trajectory for `samples/`, with secrets hidden and long texts shortened."""
    prompt = _stored(tokenizer.decode(trajectory.prompt.tokens, special=True), MAX_TEXT_CHARS)
    response = _stored(tokenizer.decode(trajectory.response), MAX_TEXT_CHARS)
    room = len(prompt) + len(response) + _SPARE_MESSAGE_CHARS
    return {
        "prompt": prompt,
        "response": response,
        "reward": trajectory.reward,
        "finish": trajectory.finish,
        "data_source": _stored(trajectory.prompt.data_source, _MAX_LABEL_CHARS),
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
    """Return messages with secrets hidden, and the longest texts cut to an equal length to fit `room` characters."""
    plain = hidden_everywhere(json.loads(json.dumps(messages, default=str, skipkeys=True)))
    texts = {place: text for place, text in leaves(plain) if isinstance(text, str)}
    left, limit = room, room
    for index, size in enumerate(sorted(map(len, texts.values()))):
        if size * (len(texts) - index) > left:
            limit = max(left // (len(texts) - index), 100)
            break
        left -= size
    fitted = with_leaves(plain, {place: shortened(text, limit) for place, text in texts.items()})
    whole = json.dumps(fitted, ensure_ascii=False)
    if len(whole) > 4 * room:  # the size lies in the number of values, and not in any text
        return [{"role": "messages", "content": shortened(whole, room)}]
    return fitted
