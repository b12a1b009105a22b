"""The scorer for coding problems, which runs a response's program against unit tests in the sandbox."""

import ast
import contextlib
import json
import re
import secrets
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

from megarl.config.agent import SandboxConfig
from megarl.errors import InputError
from megarl.rewards.sandbox import run_python

SOURCES = ("codecontests", "apps", "codeforces", "taco", "code")
_Test = Callable[[str, SandboxConfig], bool]
_FENCE = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n`]*\n(.*?)^[ \t]*```", re.MULTILINE | re.DOTALL)
# The result is compared outside the sandbox, so the program never sees what is expected.
_CALL = """
import json as _json, sys as _sys
_function = globals().get({name!r}) or getattr(Solution(), {name!r})
print("\\n" + _json.dumps(_function(*_json.load(_sys.stdin))))
"""


def unit_tests(solution: str, ground_truth: Any, sandbox: SandboxConfig) -> dict[str, Any]:
    """Score a program: 1 if the response's last Python block, or else all of it, passes every test.

    The first failure ends the tests.
    """
    tests = _parse_tests(ground_truth)
    fenced = [(language.lower(), body) for language, body in _FENCE.findall(solution)]
    blocks = [body for name, body in fenced if name in ("py", "python", "python3")]
    blocks = blocks or [body for name, body in fenced if not name]
    code = textwrap.dedent(blocks[-1]) if blocks else solution
    return {"score": float(bool(code.strip()) and all(test(code, sandbox) for test in tests)), "format": bool(blocks)}


def _parse_tests(ground_truth: Any) -> list[_Test]:
    """Parse the ground truth into tests: `assert` statements, stdin and stdout pairs, or a function's calls."""
    given = ground_truth
    if isinstance(given, str) and given.lstrip()[0] in "{[":
        with contextlib.suppress(ValueError):
            given = json.loads(given)
    if isinstance(given, list) and given and all(isinstance(line, str) for line in given):
        given = "\n".join(given)
    if isinstance(given, str) and "assert" in given:
        return [partial(_passes_asserts, _with_test_calls(given))]
    inputs, outputs = (given.get(key) if isinstance(given, dict) else None for key in ("inputs", "outputs"))
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs) > 0):
        raise InputError("the ground truth must be `assert` statements, or have equally many `inputs` and `outputs`")
    check = partial(_returns_expected, given["fn_name"]) if given.get("fn_name") else _prints_expected
    return [partial(check, *case) for case in zip(inputs, outputs, strict=True)]


def _with_test_calls(tests: str) -> str:
    """Return the tests' source with a call of each `test_...` function appended.

    Raises InputError for tests in which no assert would run, since any program would pass them.
    """
    try:
        body = ast.parse(tests).body
    except (SyntaxError, ValueError) as error:
        raise InputError(f"the ground truth is not valid Python: {error}") from None
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    calls = [f"{name}()" for name, node in functions.items() if name.startswith("test") and not node.args.args]
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    run = [node for statement in body if not isinstance(statement, definitions) for node in ast.walk(statement)]
    if not calls and not any(isinstance(n, ast.Assert) or (isinstance(n, ast.Name) and n.id in functions) for n in run):
        raise InputError("the ground truth only defines its tests; end it with a call, such as check(NAME)")
    return "\n".join([tests, *calls])


def _passes_asserts(tests: str, code: str, sandbox: SandboxConfig) -> bool:
    # Printed last, to show that the tests ran to their end and no `exit(0)` cut them short.
    proof = secrets.token_hex(8)
    run = run_python(f"{code}\n\n{tests}\n\nprint({proof!r})\n", sandbox)
    return run.status == 0 and run.stdout.endswith(f"{proof}\n")


def _prints_expected(given: Any, expected: Any, code: str, sandbox: SandboxConfig) -> bool:
    """Return whether the program, with `given` as standard input, prints `expected`. Whitespace is ignored."""
    run = run_python(code, sandbox, _lines(given))
    return run.status == 0 and run.stdout.split() == _lines(expected).split()


def _returns_expected(name: str, given: Any, expected: Any, code: str, sandbox: SandboxConfig) -> bool:
    """Return whether the program's function `name`, called with the arguments `given`, returns `expected`.

    Data sets give arguments as a list, or as JSON text with one on each line. APPS wraps a result in a list.
    """
    if isinstance(given, str):
        given, expected = [json.loads(line) for line in given.splitlines()], json.loads(expected)
    run = run_python(f"from typing import *\n{code}\n{_CALL.format(name=name)}", sandbox, json.dumps(given))
    try:
        found = json.loads(run.stdout.rstrip().rpartition("\n")[2])
    except (ValueError, RecursionError):
        return False
    return run.status == 0 and expected in (found, [found])


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) + "\n" if isinstance(value, list) else str(value)
