"""Built-in parsers for the formats in which models write tool calls.

Each parser takes the text of one assistant turn, which keeps its special tokens except for the final end token, and the
tools' schemas. It returns a `Message` with the content and the calls. A malformed call becomes a `Call` whose `error`
is set.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from megarl.agents.records import Call, Message
from megarl.data.tokenizer import Tools

Parser = Callable[[str, Tools], Message]
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_TOOL_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^<>]*)>")
_PARAMETER = re.compile(r"<parameter=([^<>]*)>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)", re.DOTALL)
_ARG = re.compile(r"<arg_key>([^<>]*)</arg_key>\s*<arg_value>(.*?)(?:</arg_value>|\Z)", re.DOTALL)
_PREFIX = "(?:\uff5cDSML\uff5c ?|\\w{1,20}:)?"
_INVOKE = re.compile(rf'<{_PREFIX}invoke name="([^"<>]*)">(.*?)(?:</{_PREFIX}invoke>|\Z)', re.DOTALL)
_INVOKE_PARAMETER = re.compile(
    rf'<{_PREFIX}parameter name="([^"<>]*)"(?: string="(true|false)")?>(.*?)(?:</{_PREFIX}parameter>|\Z)', re.DOTALL
)
_INVOKE_WRAPPER = re.compile(rf"</?{_PREFIX}(?:function_calls|tool_calls?|calls)>")
_GEMMA_CALL = re.compile(r"<\|tool_call>(.*?)(?:<tool_call\|>|\Z)", re.DOTALL)
_GEMMA_KEY = re.compile(r'([{,])\s*([^\s{}\[\],:"]+)\s*:')
_PYTHON_CALLS = re.compile(
    r"(?:<\|tool_call_start\|>|<function_calls>)(.*?)(?:<\|tool_call_end\|>|</function_calls>|\Z)", re.DOTALL
)
_PYTHON_VALUE = re.compile(r"\s*([\[{]|(True|False|None)\s*\Z)")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def hermes(text: str, _tools: Tools) -> Message:
    """Parse the tool calls of Hermes, Qwen2.5 and Qwen3: JSON between `<tool_call>` tags."""
    return Message(_TOOL_CALL.sub("", text), tuple(map(_call_from_json_text, _TOOL_CALL.findall(text))))


def llama3(text: str, _tools: Tools) -> Message:
    """Parse a Llama 3 tool call: the whole turn is one call in JSON, optionally after `<|python_tag|>`."""
    before, tag, call = text.rpartition("<|python_tag|>")
    return (
        Message(before, (_call_from_json_text(call),))
        if tag or re.match(r'\s*\{\s*"(name|type)"', call)
        else Message(text)
    )


def gpt_oss(text: str, _tools: Tools) -> Message:
    """Parse a gpt-oss turn in the Harmony format: a series of messages, each on a channel.

    A message with a recipient is a tool call, and ends the turn. The openai-harmony library is not used, because it
    downloads its vocabulary and raises on a malformed turn.
    """
    content, reasoning, calls = list[str](), list[str](), []
    for message in text.split("<|start|>"):
        header, marker, body = message.removesuffix("<|end|>").partition("<|message|>")
        recipient = re.search(r"(?<!\S)to=(?:functions\.)?([^\s<]*)", header) if marker else None
        calls = [json_call(recipient[1], body)] if recipient else []
        if not recipient:
            (reasoning if "<|channel|>analysis" in header else content).append(body if marker else header)
    return Message("\n".join(content), tuple(calls), "\n".join(reasoning))


def xml_parameters(text: str, tools: Tools) -> Message:
    """Parse the tool calls of Qwen3-Coder, Qwen3.5 and Nemotron.

    Each call has `<function=NAME>` and `<parameter=KEY>` tags between `<tool_call>` tags.
    """

    def read(body: str) -> Call:
        if (name := _FUNCTION.search(body)) is None:
            return Call("", {}, "the call must open with <function=NAME>")
        inside = body.rstrip().removesuffix("</function>")
        return _typed_call(name[1].strip(), _PARAMETER.findall(inside), tools)

    return Message(_TOOL_CALL.sub("", text), tuple(map(read, _TOOL_CALL.findall(text))))


def arg_keys(text: str, tools: Tools) -> Message:
    """Parse GLM's and Laguna's calls: in `<tool_call>` tags, a name and then `<arg_key>` and `<arg_value>` pairs."""
    bodies = _TOOL_CALL.findall(text)
    calls = (_typed_call(body.partition("<arg_key>")[0].strip(), _ARG.findall(body), tools) for body in bodies)
    return Message(_TOOL_CALL.sub("", text), tuple(calls))


def invoke_tags(text: str, tools: Tools) -> Message:
    """Parse the tool calls of DeepSeek V4 and Muse: `invoke` and `parameter` tags, each with a `name` attribute."""

    def read(name: str, body: str) -> Call:
        parameters = _INVOKE_PARAMETER.findall(body)
        call = _typed_call(name, [(key, value) for key, _, value in parameters], tools)
        return Call(name, call.arguments | {key: value for key, is_text, value in parameters if is_text == "true"})

    calls = tuple(read(name, body) for name, body in _INVOKE.findall(text))
    if not calls and _INVOKE_WRAPPER.search(text):
        calls = (Call("", {}, "the call has no invoke tag with a name"),)
    return Message(_INVOKE_WRAPPER.sub("", _INVOKE.sub("", text)), calls)


def gemma_calls(text: str, _tools: Tools) -> Message:
    """Parse Gemma 4's tool calls: `call:NAME{key:value}`, where strings are enclosed in `<|"|>` tokens."""

    def read(body: str) -> Call:
        name, brace, rest = body.strip().removeprefix("call:").partition("{")
        pieces = (brace + rest).split('<|"|>')
        pieces[::2] = [_GEMMA_KEY.sub(r'\1"\2":', piece).replace(":None", ":null") for piece in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        return json_call(name, "".join(pieces))

    return Message(_GEMMA_CALL.sub("", text), tuple(map(read, _GEMMA_CALL.findall(text))))


def python_calls(text: str, _tools: Tools) -> Message:
    """Parse the tool calls of LFM2 and OLMo 3: Python's `NAME(key=value)`, in a list or one on each line."""
    calls = (call for body in _PYTHON_CALLS.findall(text) for call in _parse_python_calls(body))
    return Message(_PYTHON_CALLS.sub("", text), tuple(calls))


def mistral_calls(text: str, _tools: Tools) -> Message:
    """Parse Mistral's tool calls: `[TOOL_CALLS]NAME[ARGS]{...}` for each.

    Older models write `[TOOL_CALLS]` once, and then a JSON list of calls.
    """
    content, *bodies = text.split("[TOOL_CALLS]")
    calls: list[Call] = []
    for body in bodies:
        name, marker, arguments = body.partition("[ARGS]")
        if marker:
            calls.append(json_call(name.partition("[CALL_ID]")[0].strip(), arguments))
        else:
            call_list = _parse_argument(body)
            if isinstance(call_list, list) and call_list:
                calls += map(_call_from_json_object, call_list)
            else:
                calls.append(_call_from_json_text(body))
    return Message(content, tuple(calls))


def inkling_calls(text: str, _tools: Tools) -> Message:
    """Parse an Inkling turn: a series of messages, where a call is JSON after `<|content_invoke_tool_json|>`."""
    parts = [message.partition("<|content_invoke_tool_json|>") for message in text.split("<|end_message|>")]
    calls = (_call_from_json_text(call) for _, marker, call in parts if marker)
    return Message("".join(content for content, marker, _ in parts if not marker), tuple(calls))


PARSERS: dict[str, Parser] = {
    "hermes": hermes,
    "gpt-oss": gpt_oss,
    "xml-parameters": xml_parameters,
    "arg-keys": arg_keys,
    "invoke-tags": invoke_tags,
    "gemma-calls": gemma_calls,
    "python-calls": python_calls,
    "mistral-calls": mistral_calls,
    "inkling-calls": inkling_calls,
    "llama3": llama3,
}


def json_call(name: str, arguments: Any) -> Call:
    """Build a `Call` from a tool's name and its arguments, given as JSON text or already decoded.

    Invalid JSON gives a call whose `error` is set.
    """
    try:
        arguments = json.loads(arguments.strip() or "{}", strict=False) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        return Call(name, {}, f"the arguments are not valid JSON: {error!s:.200}")
    return Call(name, {} if arguments is None else arguments)


def _call_from_json_text(text: str) -> Call:
    """Parse JSON text that holds both the tool's name and its arguments."""
    try:
        # Not strict, since models write code with unescaped newlines.
        return _call_from_json_object(json.loads(text, strict=False))
    except (ValueError, RecursionError) as error:
        return Call("", {}, f"the call is not valid JSON: {error!s:.200}")


def _call_from_json_object(call: Any) -> Call:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return Call("", {}, 'the call must be a JSON object with a "name"')
    return json_call(call["name"], call.get("arguments", call.get("parameters", call.get("args"))))


def _typed_call(name: str, pairs: list[tuple[str, str]], tools: Tools) -> Call:
    """Build a `Call` from (parameter, text) pairs, converting each text to the type that the tool's schema expects.

    The XML-like formats quote nothing, so only the schema distinguishes the string `3` from the number.
    """
    functions = (tool.get("function", tool) for tool in tools)
    schema = next((function.get("parameters") or {} for function in functions if function.get("name") == name), {})
    properties = schema.get("properties") or {}
    return Call(
        name, {key: text if _accepts_string(properties.get(key)) else _parse_argument(text) for key, text in pairs}
    )


def _accepts_string(schema: Any) -> bool:
    """Return whether a parameter's JSON schema accepts a string."""
    if not isinstance(schema, dict):
        return False
    kinds = schema.get("type")
    alternatives = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    return "string" in (kinds if isinstance(kinds, list) else [kinds]) or any(map(_accepts_string, alternatives))


def _parse_argument(text: str) -> Any:
    """Parse an argument's text as JSON, or else as a Python literal, which is how Jinja templates print values.

    Any other text is returned as it is, so that the tool's own validation rejects it.
    """
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        if not _PYTHON_VALUE.match(text):
            return text
        call = _parse_python_calls(f"f(value={text.strip()})")[0]
        return call.arguments.get("value", text)


class _WithJsonConstants(ast.NodeTransformer):
    """Rewrites the names `true`, `false` and `null` in a Python expression as constants."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _parse_python_calls(source: str) -> list[Call]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as `\d`
            statements = ast.parse(source.strip()).body
        expressions = [statement.value if isinstance(statement, ast.Expr) else statement for statement in statements]
        nodes = [node for given in expressions for node in (given.elts if isinstance(given, ast.List) else [given])]
        return list(map(_call_from_ast, nodes)) or [Call("", {}, "the list of calls is empty")]
    except _UNREADABLE as error:
        return [Call("", {}, f"the calls are not valid Python: {error!s:.200}")]


def _call_from_ast(node: ast.AST) -> Call:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        return Call("", {}, "a call must be written as NAME(key=value, ...)")
    arguments = {key.arg: ast.literal_eval(_WithJsonConstants().visit(key.value)) for key in node.keywords}
    return json_call(ast.unparse(node.func).replace(" - ", "-"), json.dumps(arguments))
