"""The files that travel with a model's weights: its tokenizer, chat template and generation settings."""

import shutil
from pathlib import Path

from megarl.weights.files.folder import ModelFolder, TokenizerChanges
from megarl.weights.files.json_files import read_json, write_json
from megarl.weights.files.kimi_tokenizer import has_kimi_tokenizer, write_kimi_tokenizer

_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_OTHERS = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "*processor_config.json",  # of a multimodal model
)


def copy_companions(model: ModelFolder, folder: Path) -> None:
    """Copy the model's tokenizer files and generation settings, changed to use the run's template and end tokens."""
    source, changes = model.tokenizer_path, model.tokenizer_changes
    patterns = _OTHERS if changes.chat_template is not None else _OTHERS + _TEMPLATES
    for file in (file for pattern in patterns for file in source.glob(pattern) if file.is_file()):
        (folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / file.relative_to(source))
    for file in (model.generation_file, *model.path.glob("LICENSE*")):
        if file.is_file():
            shutil.copyfile(file, folder / file.name)
    if has_kimi_tokenizer(source):
        write_kimi_tokenizer(source, folder)
    _write_tokenizer_settings(changes, folder)
    if changes.end_tokens:
        _list_end_tokens(model, folder / "generation_config.json")


def _write_tokenizer_settings(changes: TokenizerChanges, folder: Path) -> None:
    file = folder / "tokenizer_config.json"
    original = read_json(file) if file.is_file() else {}
    settings = dict(original)
    if changes.chat_template is not None:
        (folder / "chat_template.jinja").write_text(changes.chat_template, encoding="utf-8")
        settings.pop("chat_template", None)
    if changes.special_tokens is not None:
        # This class reads tokenizer.json as it is, in transformers 4 and 5, and has no special tokens by default.
        settings = changes.special_tokens | settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
    if settings != original:
        write_json(file, settings)


def _list_end_tokens(model: ModelFolder, file: Path) -> None:
    """Add the run's end tokens to `generation_config.json`.

    transformers stops at that file's `eos_token_id` or, without the file, at the config's.
    """
    if file.is_file():
        settings = read_json(file)
    else:
        config = model.language_config()
        settings = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    given = settings.get("eos_token_id")
    listed = given if isinstance(given, list) else [] if given is None else [given]
    if missing := sorted({*model.tokenizer_changes.end_tokens, *model.stop_tokens()} - set(listed)):
        settings.pop("_from_model_config", None)  # with it, transformers may read the config again
        write_json(file, settings | {"eos_token_id": [*listed, *missing]})
