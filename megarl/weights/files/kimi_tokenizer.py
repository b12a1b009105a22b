"""Kimi's tokenizer as a `tokenizer.json`. It is published as a tiktoken vocabulary, with code that is never run."""

import base64
import functools
from pathlib import Path

from megarl.config.limits import MAX_VOCABULARY_BYTES, check_size
from megarl.errors import InputError
from megarl.weights.files.json_files import read_json, write_json

_VOCABULARY, _SETTINGS = "tiktoken.model", "tokenizer_config.json"
_RESERVED_TOKENS = 256  # the ids after the vocabulary's, of which the settings name some
# Kimi splits text as OpenAI's o200k does, except that Han characters stand apart, and a slash is like other symbols.
_UPPER, _LOWER = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_BEFORE_WORD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def has_kimi_tokenizer(folder: Path) -> bool:
    """Return whether the folder's only tokenizer is the one that Kimi K2 and Moonlight are published with."""
    if (folder / "tokenizer.json").is_file() or not all((folder / name).is_file() for name in (_VOCABULARY, _SETTINGS)):
        return False
    code = str(read_json(folder / _SETTINGS).get("auto_map"))
    return "tokenization_kimi." in code or "tokenization_moonshot." in code


def write_kimi_tokenizer(source: Path, folder: Path) -> None:
    """Write `tokenizer.json`, and settings that need no code, for the tokenizer in `source`. Raises InputError."""
    settings = read_json(source / _SETTINGS)
    check_size(source / _VOCABULARY, MAX_VOCABULARY_BYTES)
    try:
        added = settings.get("added_tokens_decoder", {}).items()
        named = tuple((int(number), token["content"], bool(token.get("special"))) for number, token in added)
        converted = _converted((source / _VOCABULARY).read_bytes(), named)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read the tokenizer in {source}: {error!r}") from None
    (folder / "tokenizer.json").write_text(converted, encoding="utf-8")
    settings.pop("auto_map")
    write_json(folder / _SETTINGS, settings | {"tokenizer_class": "PreTrainedTokenizerFast"})


@functools.lru_cache(1)  # it takes seconds, and every checkpoint needs it
def _converted(vocabulary: bytes, named: tuple[tuple[int, str, bool], ...]) -> str:
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, vocabulary.strip().splitlines())}

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(_: str) -> dict[bytes, int]:
            """tiktoken's own reader would keep a copy by the file's path, and never notice a change."""
            return ranks

    tokenizer = Converter(pattern=SPLIT_PATTERN).converted()  # type: ignore[no-untyped-call]
    by_id = {number: (text, special) for number, text, special in named}
    for number in range(len(ranks), max(len(ranks) + _RESERVED_TOKENS - 1, *by_id, 0) + 1):
        text, special = by_id.get(number, (f"<|reserved_token_{number}|>", True))
        tokenizer.add_tokens([AddedToken(text, normalized=False, special=special)])
    return str(tokenizer.to_str())
