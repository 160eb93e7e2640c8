"""What the words of --env-id, --env-kwargs and --env-wrappers name."""

import ast
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from frugalrl.errors import UsageError
from frugalrl.flags import PLAIN_NUMBER

_NAMED_VALUES = {"true": True, "false": False, "inf": float("inf"), "-inf": float("-inf")}


class _Ambiguous(Exception):
    """A number that would lose some of what was typed, as the version 1.10 would."""


def parse_kwargs(words: Sequence[str]) -> dict[str, Any]:
    kwargs = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (equals and key.isidentifier()):
            raise UsageError(f"--env-kwargs takes words such as size=8, not {word!r}")
        if key in kwargs:
            raise UsageError(f"--env-kwargs has {key} twice")
        if text[:1] not in "[({'\"" and re.search(r"[,\s]\w+=|^[-\d.]+,[-\d.,]*$", text):
            raise UsageError(
                f"--env-kwargs {word}: give each argument as a word of its own, write a list as "
                f"{key}=[1,2], or put quotes around text, as in \"{key}='a,b'\""
            )
        try:
            kwargs[key] = _value(text)
        except _Ambiguous as error:
            typed, number = error.args
            raise UsageError(
                f"--env-kwargs {word}: is {typed} a number or text? Write {number} for the "
                f"number, or put quotes around the text, as in \"{key}='{typed}'\""
            ) from None
        except SyntaxError as error:
            raise UsageError(
                f"--env-kwargs {word}: write a list as one word, such as {key}=[1,2], "
                "and put quotes around text that starts with a bracket"
            ) from error
    return kwargs


def import_module(module: str, flag: str, word: str) -> ModuleType:
    if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
        form = "module:id or module:Class" if flag == "--env-id" else "module:Name"
        raise UsageError(f"{flag} {word}: write {form}, with a module as for `import`")
    if os.getcwd() not in sys.path:  # `python folder/script.py` searches only that folder
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"{flag} {word}: {error}") from error


def callable_in(module: ModuleType, name: str) -> Callable[..., Any] | None:
    found: Any = module
    for attribute in name.split("."):
        found = getattr(found, attribute, None)
    return found if callable(found) else None


def load_wrapper(word: str) -> Callable[..., Any]:
    module, _, name = word.rpartition(":")
    wrapper = callable_in(import_module(module, "--env-wrappers", word), name)
    if wrapper is None:
        raise UsageError(f"--env-wrappers {word}: {module} has no class or function {name}")
    return wrapper


def _value(text: str) -> Any:
    if text.lower() in _NAMED_VALUES:
        return _NAMED_VALUES[text.lower()]
    if text.startswith(("[", "(")):
        node = ast.parse(text, mode="eval").body
        if not isinstance(node, ast.List | ast.Tuple):
            raise SyntaxError(text)
        items = [_value(ast.get_source_segment(text, item) or "") for item in node.elts]
        return items if isinstance(node, ast.List) else tuple(items)
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
    is_number = isinstance(value, int | float) and "#" not in text
    if is_number and not PLAIN_NUMBER.fullmatch(text.strip()):
        raise _Ambiguous(text, value)
    return value if is_number or text == "None" or isinstance(value, str | dict) else text
