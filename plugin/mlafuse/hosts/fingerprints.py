"""Fingerprints of a host's code: hashes of syntax trees, read from its files without importing it.

Comments, docstrings, formatting and the Python version leave a fingerprint as it is. Decorators,
default values, and the bases and decorators of a method's class are part of it.
"""

import ast
import functools
import hashlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# `ctx` follows from a node's place, and the others from how a literal or a comment is spelt.
_IGNORED_FIELDS = ("ctx", "kind", "type_comment")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def package_folder(package: str) -> Path:
    """Where `import package` would find it."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"{package} is not installed")
    return Path(spec.submodule_search_locations[0])


def fingerprint(folder: Path, symbol: str) -> str | None:
    """The hash of `package.module:Class.name` in the package at `folder`, or None if it is absent.

    Every statement that binds the name counts, so rebinding a function further down changes it.
    """
    module, _, name = symbol.partition(":")
    stem = folder.joinpath(*module.split(".")[1:])
    files = (file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file())
    if (file := next(files, None)) is None:
        return None
    found = list(_definitions(_parsed(file.read_bytes()), name.split(".")))
    return hashlib.sha256(ascii(found).encode()).hexdigest()[:16] if found else None


@functools.lru_cache(maxsize=1)  # Seams list their symbols file by file.
def _parsed(source: bytes) -> ast.Module:
    return ast.parse(source)


def _definitions(scope: ast.AST, path: list[str]) -> Iterator[Any]:
    for statement in _statements(scope):
        if _binds(statement, ".".join(path)):
            yield _canonical(statement)
        elif isinstance(statement, ast.ClassDef) and statement.name == path[0]:
            header = _canonical([*statement.decorator_list, *statement.bases, *statement.keywords])
            yield from ([header, definition] for definition in _definitions(statement, path[1:]))


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    """A module's or class's own statements, including those under `if` and `try`."""
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, ast.expr):
            yield child
            if not isinstance(child, _SCOPES):
                yield from _statements(child)


def _binds(statement: ast.AST, name: str) -> bool:
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return statement.name == name
        case ast.Assign(targets=targets):
            return any(ast.unparse(target) == name for target in targets)
        case ast.AnnAssign(target=target) | ast.AugAssign(target=target):
            return ast.unparse(target) == name
        case ast.ImportFrom(names=aliases):
            return any((alias.asname or alias.name) == name for alias in aliases)
    return False


def _canonical(node: Any) -> Any:
    """The tree as nested lists. Later Pythons add fields, which are empty in code that all run."""
    if isinstance(node, list):
        return [_canonical(child) for child in node if not _is_docstring(child)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", *_fstring_parts(node)]
    if not isinstance(node, ast.AST):
        return node
    fields = {
        name: _canonical(value)
        for name, value in ast.iter_fields(node)
        if name not in _IGNORED_FIELDS and value not in (None, [])
    }
    return [type(node).__name__, *sorted(fields.items())]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _fstring_parts(node: ast.JoinedStr) -> Iterator[Any]:
    """Python 3.12 cuts the text between an f-string's fields differently from 3.11."""
    text = ""
    for part in node.values:
        if isinstance(part, ast.Constant):
            text += str(part.value)
        else:
            yield from (text, _canonical(part))
            text = ""
    yield text
