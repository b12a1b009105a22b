"""SGLang's tool-call parsers, which need no engine."""

import importlib.util
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

from megarl.errors import InputError
from megarl.rollout.sglang.settings import select_device

# From a turn's text and the tools' schemas to its content, and each call's name and arguments as JSON text.
Extract = Callable[[str, Sequence[dict[str, Any]]], tuple[str, list[tuple[str, str]]]]


def sglang_parser(name: str) -> Extract:
    if importlib.util.find_spec("sglang") is None:
        raise InputError(f"agent.parser={name} is not built in, and SGLang is not installed; run `make install`")
    if "sglang" not in sys.modules:
        import torch

        select_device("cuda" if torch.cuda.is_available() else "cpu")

    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.environ import envs
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    if name not in (known := FunctionCallParser.ToolCallParserEnum):
        raise InputError(f"agent.parser={name} must be FILE.py:NAME or one of {', '.join(sorted(known))}")
    logging.getLogger("sglang.srt.function_call").setLevel(logging.CRITICAL)  # it would print the model's text

    def extract(text: str, tools: Sequence[dict[str, Any]]) -> tuple[str, list[tuple[str, str]]]:
        parser = FunctionCallParser([Tool(**tool) for tool in tools], name)
        try:
            with envs.SGLANG_FORWARD_UNKNOWN_TOOLS.override(True):
                content, calls = parser.parse_non_stream(text)
        except Exception:  # not all of them expect any text at all
            content, calls = text, []
        if not calls and parser.has_tool_call(text):
            return content, [("", "")]  # they drop what they cannot read, and the model should hear of it
        return content or "", [(call.name or "", call.parameters) for call in calls]

    return extract
