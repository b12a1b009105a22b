"""YAML with the scalars that people expect: `1e-6` is a number, `010` is ten, and `no` or a date is text."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 32, 100_000
_TAG = "tag:yaml.org,2002:"
_KEY = re.compile(r"(?m)^[ \xa0]*\w+:[ \xa0]*")
_FLOAT = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?$")


class _Loader(yaml.CSafeLoader):
    """On libyaml, which unlike the Python scanner accepts a tab after a colon."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012  (PyYAML's own class-level table)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that `parse` would take for a number."""


for _tag, _pattern in {
    "null": re.compile(r"(~|null|Null|NULL|)$"),
    "bool": re.compile(r"(true|True|TRUE|false|False|FALSE)$"),
    "int": re.compile(r"[-+]?\d+(_\d+)*$"),
    "float": _FLOAT,
    "merge": re.compile(r"<<$"),
}.items():
    _Loader.add_implicit_resolver(_TAG + _tag, _pattern, None)
    _Dumper.add_implicit_resolver(_TAG + _tag, _pattern, None)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


class _HydraLoader(_Loader):
    """To OmegaConf, `no` and `off` are false."""


_HydraLoader.add_implicit_resolver(_TAG + "bool", re.compile(r"(?i)(yes|no|on|off)$"), None)


def read(path: Path, for_hydra: bool = False) -> Any:
    """Raises OSError or ValueError."""
    with path.open("rb") as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
    return parse(content, for_hydra)


def parse(text: str | bytes, for_hydra: bool = False) -> Any:
    """Raises ValueError, with the line, if the text is not YAML. Bytes may be UTF-8 or UTF-16."""
    if isinstance(text, bytes):
        try:
            text = text.decode("utf-16" if text[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"it is not UTF-8 text ({error})") from None
    # Text pasted from a web page has no-break spaces, which YAML would take as part of a key.
    text = _KEY.sub(lambda key: key[0].replace("\N{NO-BREAK SPACE}", " "), text)
    try:
        _check_size(text)
        return yaml.load(text, _HydraLoader if for_hydra else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = " (indent with spaces, not tabs)" if re.search(r"(?m)^ *\t", text) else ""
        raise ValueError(f"{line}{error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None


def _check_size(text: str) -> None:
    """An alias counts as all that it stands for. Building deep nesting would overflow libyaml's stack."""
    opened, anchors, values = list[tuple[str | None, int]](), dict[str | None, int](), 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            inside = any(anchor == event.anchor for anchor, _ in opened)
            values += MAX_VALUES if inside else anchors.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchors[anchor] = values - before
        values += isinstance(event, yaml.NodeEvent)
        if len(opened) > MAX_DEPTH or values > MAX_VALUES:
            problem = f"it nests over {MAX_DEPTH} deep" if values <= MAX_VALUES else f"it has over {MAX_VALUES} values"
            raise ValueError(f"line {event.start_mark.line + 1 if event.start_mark else 1}: {problem}")


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
