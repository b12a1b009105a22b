"""Records which of megarl's statements run, and which arms of its conditional expressions, in any process.

Ray and the engines end their workers with SIGKILL, which loses what coverage.py holds in memory. Here each source file
has a file of flags that all processes map, so a flag is stored as soon as it is set. The flags are named by the
source's hash, so those of an edited file never count.
"""

import ast
import builtins
import hashlib
import marshal
import mmap
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


def key_of(source):
    return hashlib.sha256(source).hexdigest()[:24]


class Marker(ast.NodeTransformer):
    """Puts a mark before each statement and in each arm. `marked` has the scope and the node of each."""

    def __init__(self, key):
        self._key, self._scope, self.marked = key, [], []

    def visit(self, node):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            self._scope.append(node.name)
            self.generic_visit(node)
            self._scope.pop()
            return node
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            return node
        self.generic_visit(node)
        if isinstance(node, ast.IfExp):
            node.body, node.orelse = (self._marked_arm(arm) for arm in (node.body, node.orelse))
        elif isinstance(node, ast.stmt) and not _does_nothing(node):
            return [ast.copy_location(ast.Expr(self._mark(node)), node), node]
        return node

    def _marked_arm(self, arm):
        return ast.copy_location(ast.BoolOp(ast.Or(), [self._mark(arm), arm]), arm)

    def _mark(self, node):
        self.marked.append((".".join(self._scope), node))
        call = ast.parse(f"__reached__[{self._key!r}].__setitem__({len(self.marked) - 1}, 1)", mode="eval").body
        for part in ast.walk(call):
            ast.copy_location(part, node)
        return call


def _does_nothing(statement):
    """Such as a docstring, which must stay first, or the `...` of a protocol."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    )


class _Flags(dict):
    """By source key. It lives in `builtins`, which a function that is pickled by value does not take along."""

    def __init__(self, folder):
        self.folder = folder

    def __missing__(self, key):
        with open(f"{self.folder}/{key}.flags", "a+b") as file:
            file.truncate(1 << 14)
            self[key] = mmap.mmap(file.fileno(), 0)
        return self[key]


class _MarkingLoader(SourceFileLoader):
    def get_code(self, name):
        source = self.get_data(self.path)
        cached = f"{builtins.__reached__.folder}/{key_of(source + self.path.encode())}.{sys.implementation.cache_tag}"
        if not os.path.exists(cached):
            code = compile(Marker(key_of(source)).visit(ast.parse(source)), self.path, "exec")
            with open(draft := f"{cached}.{os.getpid()}", "wb") as file:
                marshal.dump(code, file)
            os.replace(draft, cached)
        return marshal.loads(self.get_data(cached))


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name.startswith("megarl.") else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _MarkingLoader(name, spec.origin)
        return spec


def record_in(folder):
    """A process that cannot write there, such as a sandbox's, records nothing."""
    if os.access(folder, os.W_OK):
        builtins.__reached__ = _Flags(folder)
        sys.meta_path.insert(0, _Finder)
