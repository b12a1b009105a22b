"""Reading and writing YAML with the scalars that people expect: `1e-6` is a number, `010` is ten, and `no` is text."""

import re
from pathlib import Path
from typing import Any

import webencodings
import yaml
from yamlcore import CommonConstructor, CommonResolver

from megarl.config.references import ENV_REFERENCE

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 32, 100_000
MAX_CHARS = 4 << 20  # of all keys and values, with each alias written out
_TAG = "tag:yaml.org,2002:"
_KEY = re.compile(r"(?m)^[ \xa0]*\w+:[ \xa0]*")
# Inside `{...}` or `[...]` YAML would take the braces of `${env:NAME}` for its own, so it is parsed with others.
_DISGUISE, _DISGUISED = "$\ue000\\1\ue001", re.compile("\\$\ue000(\\w+)\ue001")
_TAG_NAME = re.compile(r"(?<=for the tag) .*")  # a password that begins with `!` is read as a tag
_HINTS = {
    r"\A\s*```": "remove the Markdown code fence around it",
    r"(?m)^ *\t": "indent with spaces, not tabs",
    r"(^|:\s+)[!*@]": "quote a text that begins with a sign such as ! or *",
}


class _Loader(yaml.CSafeLoader, CommonResolver):  # type: ignore[misc]
    """A loader for YAML 1.2's core schema.

    It uses libyaml, which unlike PyYAML's scanner accepts a tab after a colon.
    """

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012  (PyYAML's own class-level table, which is YAML 1.1's)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        return _DISGUISED.sub(r"${env:\1}", super().construct_scalar(node))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper, CommonResolver):  # type: ignore[misc]
    """A dumper that quotes any text which YAML 1.1 or `parse` would read as another type."""


for _schema in (_Loader, _Dumper):
    _schema.init_resolvers("core")
    # Two things of YAML 1.1 that recipes use: `10_000`, and `<<` to merge mappings.
    _schema.add_implicit_resolver(_TAG + "int", re.compile(r"[-+]?\d+(_\d+)+$"), None)
    _schema.add_implicit_resolver(_TAG + "merge", re.compile(r"<<$"), None)
_Loader.add_constructor(_TAG + "int", CommonConstructor.construct_yaml_int_core)


class _HydraLoader(_Loader):
    """A loader for Hydra's files, in which `yes`, `no`, `on` and `off` are booleans, as OmegaConf reads them."""


_HydraLoader.add_implicit_resolver(_TAG + "bool", re.compile(r"(?i)(yes|no|on|off)$"), None)


def read(path: Path, for_hydra: bool = False) -> Any:
    """Read and parse a YAML file. Raises OSError or ValueError."""
    with path.open("rb") as file:
        return parse(file.read(MAX_BYTES + 1), for_hydra)


def parse(text: str | bytes, for_hydra: bool = False) -> Any:
    """Parse YAML, given as text or as UTF-8 or UTF-16 bytes. Raises ValueError, with the line, if it is invalid."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
    if isinstance(text, bytes):
        try:
            text = str(webencodings.decode(text, "utf-8", errors="strict")[0])
        except UnicodeDecodeError as error:
            raise ValueError(f"it is not UTF-8 text ({error})") from None
    # Text pasted from a web page has no-break spaces, which YAML would take as part of a key.
    text = _KEY.sub(lambda key: key[0].replace("\N{NO-BREAK SPACE}", " "), text)
    text = ENV_REFERENCE.sub(_DISGUISE, text)
    try:
        _check_size(text)
        return yaml.load(text, _HydraLoader if for_hydra else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = next((f" ({advice})" for sign, advice in _HINTS.items() if re.search(sign, text)), "")
        raise ValueError(f"{line}{_TAG_NAME.sub('', str(error.problem))}{hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None
    except (LookupError, AttributeError):  # what PyYAML 6 raises for `!!bool maybe` or `!!timestamp soon`
        raise ValueError("a value is not of the type that its `!!` tag names") from None


def _check_size(text: str) -> None:
    """Refuse YAML past a limit before it is built, since deep nesting would overflow libyaml's stack.

    An alias counts as all that it stands for.
    """
    values = chars = 0
    unfinished: list[tuple[str | None, int, int]] = []  # each open collection's anchor, and the two counts before it
    sizes: dict[str | None, tuple[int, int]] = {}  # the values and characters that each anchor stands for
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = (1, len(event.value))
            values, chars = values + 1, chars + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            is_cycle = any(anchor == event.anchor for anchor, _, _ in unfinished)
            more_values, more_chars = (MAX_VALUES, 0) if is_cycle else sizes.get(event.anchor, (1, 0))
            values, chars = values + more_values, chars + more_chars
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, values, chars))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, chars_before = unfinished.pop()
            sizes[anchor] = (values - values_before, chars - chars_before)
        where = f"line {event.start_mark.line + 1 if event.start_mark else 1}"
        if values > MAX_VALUES:
            raise ValueError(f"{where}: it has over {MAX_VALUES} values")
        if chars > MAX_CHARS:
            raise ValueError(f"{where}: with its aliases written out, it is over the limit of {MAX_CHARS >> 20} MiB")
        if len(unfinished) > MAX_DEPTH:
            raise ValueError(f"{where}: it nests over {MAX_DEPTH} deep")


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
