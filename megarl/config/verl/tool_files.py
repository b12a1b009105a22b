"""Reading verl's YAML files of tools and interactions as entries of `agent.tools` and `agent.interactions`."""

import re
import sys
from pathlib import Path
from typing import Any

from megarl.config import yaml_text
from megarl.config.references import leaves, with_leaves

Entry = dict[str, Any]
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")


def read_tools(file: Path) -> list[Entry]:
    """Read verl's `tool_config_path` file, and return its tools as `agent.tools` entries. Raises ValueError."""
    entries = []
    for given in _listed(file, "tools"):
        if given["config"].get("type", "native") != "native":
            raise ValueError(f"{given['class_name']} is not a native tool; give an MCP server under agent.tools")
        described = {"tool_schema": given["tool_schema"]} if given.get("tool_schema") else {}
        entries.append({"use": find_import_path(given["class_name"], file), "config": given["config"], **described})
    return entries


def read_interactions(file: Path) -> list[Entry]:
    """Read verl's `interaction_config_path` file as `agent.interactions` entries. Raises ValueError."""

    def name(given: Entry) -> Any:
        return given.get("name") or given["class_name"].rpartition(".")[2].removesuffix("Interaction").lower()

    listed = _listed(file, "interaction")
    return [
        {"use": find_import_path(entry["class_name"], file), "name": name(entry), "config": entry["config"]}
        for entry in listed
    ]


def _listed(file: Path, key: str) -> list[Entry]:
    try:
        tree = yaml_text.read(file, for_hydra=True)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    listed = tree.get(key) if isinstance(tree, dict) else None
    if (
        not listed
        or not isinstance(listed, list)
        or not all(isinstance(entry, dict) and "class_name" in entry for entry in listed)
    ):
        raise ValueError(f"it must have a list `{key}`, whose entries have a class_name")
    return [entry | {"class_name": str(entry["class_name"]), "config": _config(entry)} for entry in listed]


def _config(entry: Entry) -> Any:
    """Return an entry's `config`, with OmegaConf's `${oc.env:NAME}` rewritten as the recipe's `${env:NAME}`."""
    config = entry.get("config") or {}
    texts = {place: text for place, text in leaves(config) if isinstance(text, str)}
    return with_leaves(config, {place: _VARIABLE.sub(r"${env:\1}", text) for place, text in texts.items()})


def find_import_path(class_name: str, beside: Path) -> str:
    """Convert a dotted class name to `FILE.py:NAME` without importing anything. Raises ValueError.

    The module is looked for where Python would look, and then beside the YAML file.
    """
    *module, name = class_name.split(".")
    is_dotted_name = bool(module) and all(module)
    roots = [Path(), *map(Path, sys.path), beside.parent] if is_dotted_name else []
    for root in roots:
        for file in (root.joinpath(*module).with_suffix(".py"), root.joinpath(*module, "__init__.py")):
            if file.is_file():
                return f"{file}:{name}"
    raise ValueError(f"there is no module for {class_name} in the working folder, on Python's path or beside the file")
