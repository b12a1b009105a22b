#!/usr/bin/env python
"""Rewrite the table of keys at the end of docs/configuration.md from the schema."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from megarl.config.loading import recipe_keys

MANUAL = Path(__file__).with_name("configuration.md")
_HEADING = "| Key | Default | Meaning |\n|---|---|---|\n"


def rewritten() -> str:
    return MANUAL.read_text("utf-8").partition(_HEADING)[0] + _HEADING + "".join(_rows())


def _rows() -> Iterator[str]:
    keys = dict(recipe_keys())
    for key, field in keys.items():
        section, _, rest = key.partition(".")
        if section not in ("critic", "reference", "reward") or f"actor.{rest}" not in keys:
            default = None if field.is_required() else yaml.safe_dump([field.default], default_flow_style=True)
            yield f"| `{key}` | {f'`{default.strip()[1:-1]}`' if default else 'required'} | {field.description} |\n"


if __name__ == "__main__":
    MANUAL.write_text(rewritten(), "utf-8")
