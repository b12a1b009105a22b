"""The chat templates that the installed `trl` package ships, each with a small tokenizer that has its tokens."""

import functools
import importlib.util
import re
import tempfile
from pathlib import Path

from megarl.data.tokenizer import Tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if "_training" not in file.stem)
BOS, EOS = "<|bos|>", "<|eos|>"
_SPECIAL = re.compile(r"<[|\uff5c][^<>\s'+~]*>|<\w+\|>|\[/?[A-Z_]{3,}\]|<\w+_of_\w+>|</s>")
_ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_value>", "</assistant>"]


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def save_tokenizer(template, folder, special=(), saved_template=True):
    """Bytes, and a token for each tag that the template writes. Its EOS is a base model's, which ends no turn."""
    import tokenizers
    import transformers

    symbols = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([BOS, EOS, *special, *sorted(set(_SPECIAL.findall(template)))])
    backend.add_tokens([tag for tag in _ORDINARY if tag in template and tag not in special])
    saved = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=template if saved_template else None
    )
    saved.save_pretrained(folder)
    return saved


@functools.cache
def tokenizers_for(name, special=()):
    """megarl's, and transformers' own."""
    with tempfile.TemporaryDirectory() as folder:
        theirs = save_tokenizer(source(name), folder, special)
        return Tokenizer(Path(folder), {}), theirs
