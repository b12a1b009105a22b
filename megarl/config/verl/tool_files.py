"""verl's YAML files of tools and interactions, as entries of `agent.tools` and `agent.interactions`."""

import re
import sys
from pathlib import Path
from typing import Any

from megarl.config import yaml_text
from megarl.config.references import leaves, with_leaves

Entry = dict[str, Any]
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")


def read_tools(file: Path) -> list[Entry]:
    """Raises ValueError."""
    entries = []
    for given in _listed(file, "tools"):
        if given["config"].get("type", "native") != "native":
            raise ValueError(f"{given['class_name']} is not a native tool; give an MCP server under agent.tools")
        described = {"tool_schema": given["tool_schema"]} if given.get("tool_schema") else {}
        entries.append({"use": find_reference(given["class_name"], file), "config": given["config"], **described})
    return entries


def read_interactions(file: Path) -> list[Entry]:
    """Raises ValueError."""

    def name(given: Entry) -> Any:
        return given.get("name") or given["class_name"].rpartition(".")[2].removesuffix("Interaction").lower()

    listed = _listed(file, "interaction")
    return [
        {"use": find_reference(own["class_name"], file), "name": name(own), "config": own["config"]} for own in listed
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
        or not all(isinstance(own, dict) and "class_name" in own for own in listed)
    ):
        raise ValueError(f"it must have a list `{key}`, whose entries have a class_name")
    return [own | {"class_name": str(own["class_name"]), "config": _config(own)} for own in listed]


def _config(entry: Entry) -> Any:
    """With OmegaConf's references to variables as the recipe's own."""
    config = entry.get("config") or {}
    texts = {place: text for place, text in leaves(config) if isinstance(text, str)}
    return with_leaves(config, {place: _VARIABLE.sub(r"${env:\1}", text) for place, text in texts.items()})


def find_reference(class_name: str, beside: Path) -> str:
    """The module is looked for as Python would, and then beside the YAML file. Nothing is imported."""
    *module, name = class_name.split(".")
    for root in (Path(), *map(Path, sys.path), beside.parent) if all(module) and module else ():
        for file in (root.joinpath(*module).with_suffix(".py"), root.joinpath(*module, "__init__.py")):
            if file.is_file():
                return f"{file}:{name}"
    raise ValueError(f"there is no module for {class_name} in the working folder, on Python's path or beside the file")
