"""Loading a model's tokenizer and chat template from files, with the splitting rules that its author saved."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from megarl.config.limits import MAX_SETTINGS_BYTES, MAX_TEMPLATE_BYTES, MAX_VOCABULARY_BYTES, MIB, check_size
from megarl.data.files.text import chunks_of
from megarl.errors import InputError
from megarl.weights.files.kimi_tokenizer import has_kimi_tokenizer, write_kimi_tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_PIPELINE = ("normalizer", "pre_tokenizer", "model", "decoder")
_LIMITS = {
    **dict.fromkeys((*_VOCABULARY_FILES, "merges.txt", "vocab.txt"), MAX_VOCABULARY_BYTES),
    **dict.fromkeys(
        ("*config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json"), MAX_SETTINGS_BYTES
    ),
    **dict.fromkeys(("chat_template.jinja", "additional_chat_templates/*"), MAX_TEMPLATE_BYTES),
}
# Where tokenizers' rules differ: spaces, digits, contractions, case, accents, scripts, and the text after a token.
_VARIED_TEXT = (
    " What's  12345.678, I'LL say?\r\n\n\tdef f(x):\n    return {end}camelCase {end} e\u0301 \u00e9 \ufb01 \u00bd "
    "\u4f60\u597d\uff0c \u0939\u093f\u0928\u094d\u0926\u0940 \U0001f600 // a/b  "
)


class LoadedTokenizer(NamedTuple):
    """A loaded tokenizer, and whether transformers would have rebuilt it wrongly."""

    tokenizer: Any  # a transformers tokenizer
    class_misreads: bool  # the class that the folder names would split text otherwise than `tokenizer.json` does


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    """Load the tokenizer in `folder`, with the rules from its `tokenizer.json`. Raises InputError.

    transformers 5 rebuilds a tokenizer by the rules of its class, and takes only the vocabulary from the file. A
    byte-level vocabulary under `LlamaTokenizerFast`, as DeepSeek's distilled models have, then loses every space. So
    the rules are put back from `tokenizer.json`.
    """
    if has_kimi_tokenizer(folder):
        with tempfile.TemporaryDirectory() as converted:
            write_kimi_tokenizer(folder, Path(converted))
            for file in folder.glob("chat_template.*"):
                shutil.copy(file, converted)
            return load_tokenizer(Path(converted))
    # Without this check transformers builds an empty tokenizer from config.json.
    if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
        raise InputError(f"{folder} has no tokenizer; it needs one of {', '.join(_VOCABULARY_FILES)}")
    for pattern, limit in _LIMITS.items():
        for file in folder.glob(pattern):
            check_size(file, limit)

    import tokenizers
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None or not (folder / "tokenizer.json").is_file():
            return LoadedTokenizer(tokenizer, False)
        by_class, saved = _round_trip(tokenizer), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        for step in _PIPELINE:
            setattr(backend, step, getattr(saved, step))
        return LoadedTokenizer(tokenizer, _round_trip(tokenizer) != by_class)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"cannot load the tokenizer in {folder}: {error}") from None


def read_template(file: Path) -> str:
    """Read a chat template from a Jinja file, or from a JSON file such as `tokenizer_config.json`.

    Raises InputError.
    """
    try:
        file.stat()  # so that the message for a missing file names the key
        text, limit = "", MAX_SETTINGS_BYTES if file.suffix == ".json" else MAX_TEMPLATE_BYTES
        for chunk in chunks_of(file):  # the size on the disk says nothing of a pipe, or of a gzipped file
            text += chunk
            if len(text) > limit:
                raise ValueError(f"it is too large for a chat template: the limit is {limit // MIB} MiB")
        template = json.loads(text)["chat_template"] if file.suffix == ".json" else text
        if isinstance(template, list):  # of named templates
            template = {entry["name"]: entry["template"] for entry in template}["default"]
    except (KeyError, TypeError):
        template = None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read model.chat_template={file!s:.200}: {error!s:.200}") from None
    if not isinstance(template, str) or "messages" not in template:
        raise InputError(f"model.chat_template={file} holds no chat template: one is Jinja that writes `messages`")
    return template


def _round_trip(tokenizer: Any) -> tuple[list[int], str]:
    """Encode and decode a varied sample text, so that two tokenizers' rules can be compared."""
    ids = tokenizer.encode(_VARIED_TEXT.format(end=tokenizer.eos_token or ""), add_special_tokens=False, verbose=False)
    return ids, tokenizer.decode(ids)
