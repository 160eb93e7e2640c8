"""Finds the user's modules that a script imports, without running any of them."""

import ast
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from frugalrl.storage.fingerprints import fingerprint, syntax_tree

# An unedited replay.py is a part of the library, so that an upgrade starts no run anew.
SHIPPED_REPLAYS = ("a43930fb1fc9fb53", "ac6a4a60dd94684f")  # today's, and the last release's
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_MODULE_AND_NAME = re.compile(r"\s*([^\W\d][\w.]*):[\w./-]+\s*")  # as in --env-id module:Name

Modules = dict[str, Path]  # for each place, such as "games/maze.py", the file


def users_modules(script: Path, words: Iterable[str]) -> Modules:
    """Also those that are imported inside functions, and those that the `words` of flags name."""
    folders = [str(script.parent), *sys.path, os.getcwd()]
    waiting = [*_names_in(script, package=""), *named_by(words)]
    seen: set[str] = set()
    found: Modules = {}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        for place, file in _files_of(name, folders):
            if place not in found and file.resolve() != script and not _is_shipped(place, file):
                found[place] = file
                waiting += _names_in(file, package=".".join(Path(place).parent.parts))
    return dict(sorted(found.items()))


def _names_in(file: Path, package: str) -> Iterator[str]:
    """All that may be a module. `from a import b` gives a.b, of which a is a part."""
    for node in ast.walk(syntax_tree(file.read_bytes()) or ast.Pass()):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                with suppress(ImportError):  # too many dots
                    base = importlib.util.resolve_name("." * level + (module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield name
            case ast.Constant(value=str(word)):
                yield from named_by([word])


def named_by(words: Iterable[str]) -> list[str]:
    matches = (_MODULE_AND_NAME.fullmatch(word.rpartition("=")[2].strip("'\"")) for word in words)
    return [match[1] for match in matches if match]


def _files_of(name: str, folders: list[str]) -> Iterator[tuple[str, Path]]:
    """Those that `import name` runs: of its packages, and its own."""
    parts = name.split(".")
    if parts[0] in ("frugalrl", "__main__") or not parts[0].isidentifier():
        return
    for depth, part in enumerate(parts):
        spec = PathFinder.find_spec(part, folders) or (None if depth else _editable(part))
        if spec is None or (spec.origin and _is_installed(Path(spec.origin))):
            return
        folders = list(spec.submodule_search_locations or [])
        if (spec.origin or "").endswith(".py"):
            place = "/".join(parts[: depth + 1]) + ("/__init__.py" if folders else ".py")
            yield place, Path(os.path.abspath(str(spec.origin)))


def _editable(name: str) -> ModuleSpec | None:
    """`pip install -e` may add a finder of its own, in place of a folder on the path."""
    with suppress(ImportError, ValueError):
        return importlib.util.find_spec(name)
    return None


def _is_installed(file: Path) -> bool:
    is_from_pip = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_from_pip or file.resolve().is_relative_to(_STANDARD_LIBRARY)


def _is_shipped(place: str, file: Path) -> bool:
    return place == "replay.py" and fingerprint(file) in SHIPPED_REPLAYS
