"""The built-in tools, `calculator` and `python`. Their docstrings are the descriptions that the model reads."""

import ast
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from megarl.agents.records import Reply
from megarl.config.agent import SandboxConfig
from megarl.rewards.sandbox import run_python

_MAX_CHARS, _MAX_BITS = 1000, 10_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Any] = {"abs": abs, "round": round, "min": min, "max": max} | {
    name: getattr(math, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "floor", "ceil")
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculator(expression: str) -> str:
    """Evaluate arithmetic, such as (2 + 3) * 4."""
    if len(expression) > _MAX_CHARS:
        raise ValueError(f"the expression is longer than {_MAX_CHARS} characters")
    value = _evaluate(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def python(code: str, sandbox: SandboxConfig) -> Reply:
    """Run a Python program, and return what it prints. Nothing is kept between calls."""
    run = run_python(code, sandbox)
    if run.status == 0:
        return Reply(run.stdout + run.stderr)
    ending = f"it ran for over {sandbox.timeout_s:g} s" if run.status is None else f"exit status {run.status}"
    return Reply(f"{run.stdout}{run.stderr}Error: {ending}", error=True)


TOOLS: dict[str, Callable[..., Any]] = {"calculator": calculator, "python": python}


def _evaluate(node: ast.expr) -> Fraction:
    """Evaluate an arithmetic expression's syntax tree, with exact fractions where possible so that 0.1 + 0.2 is 0.3."""
    match node:
        case ast.Constant(int() | float() as number):
            result: Any = Fraction(str(number))
        case ast.Name(name) if name in _CONSTANTS:
            result = _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            result = _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            a, b = _evaluate(left), _evaluate(right)
            if isinstance(operation, ast.Pow) and abs(b) * (_bits(a) - 1) > _MAX_BITS:
                raise ValueError("the result is too large")
            result = _OPERATORS[type(operation)](a, b)
        case ast.Call(ast.Name("round"), [rounded, ast.Constant(int() as digits)], []) if abs(digits) < 100:
            result = round(_evaluate(rounded), digits)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS and (name != "round" or len(arguments) == 1):
            result = _FUNCTIONS[name](*map(_evaluate, arguments))
        case _:
            raise ValueError(f"only numbers, + - * / // % ** and {', '.join(_FUNCTIONS)} are allowed")
    if isinstance(result, complex) or _bits(Fraction(result)) > _MAX_BITS:
        raise ValueError("the result is too large, or not a real number")
    return Fraction(result)


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
