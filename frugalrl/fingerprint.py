"""A hash of what a Python file does. Comments, docstrings and formatting leave it as it is."""

import ast
import functools
import hashlib
import warnings
from pathlib import Path
from typing import Any


def fingerprint(file: Path) -> str:
    """It is empty for a file that is not there."""
    return long_fingerprint(file)[:16]


def long_fingerprint(file: Path) -> str:
    """Too long for anyone to forge."""
    return _of_source(file.read_bytes()) if file.is_file() else ""


@functools.lru_cache(maxsize=64)
def syntax_tree(source: bytes) -> ast.AST | None:
    with warnings.catch_warnings(action="ignore"):  # its import has shown them already
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError):
            return None


@functools.lru_cache(maxsize=1024)
def _of_source(source: bytes) -> str:
    tree = syntax_tree(source)
    return hashlib.sha256(_spelled(tree).encode() if tree else source).hexdigest()[:32]


def _spelled(tree: ast.AST) -> str:
    """Unlike `ast.dump`, it leaves out empty fields, of which each Python has a few more."""
    words: list[str] = []
    waiting: list[Any] = [tree]
    while waiting:
        match node := waiting.pop():
            case ast.Constant(value=value):
                words.append(ascii(value))
            case ast.AST():
                fields = {name: _effective(value) for name, value in ast.iter_fields(node)}
                fields = {name: value for name, value in fields.items() if value not in (None, [])}
                words.append(f"{type(node).__name__}({','.join(fields)})")
                waiting += fields.values()
            case list():
                words.append(f"[{len(node)}]")
                waiting += node
            case _:
                words.append(ascii(node))
    return " ".join(words)


def _effective(value: Any) -> Any:
    return [node for node in value if not _is_idle(node)] if isinstance(value, list) else value


def _is_idle(node: Any) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)
