"""What makes a run the user's own: the script, its modules and its data, and the run's copies."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
import itertools
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from frugalrl import config, files, migrate
from frugalrl.args import RunArgs, learning_settings, stored_settings
from frugalrl.errors import UsageError
from frugalrl.fingerprint import fingerprint, syntax_tree

FOLDER = "imported_code"
_REGISTERED = re.compile(r"^(ale_py|gymnax|pgx):")  # what follows is only looked up in a list


class Code(NamedTuple):
    script: Path
    modules: Modules
    folder: Path | None = None  # of a run's copies of the modules

    def fingerprints(self) -> dict[str, str]:
        """The script's own has no name, as a script may be renamed."""
        return {name: fingerprint(file) for name, file in {"": self.script, **self.modules}.items()}

    def described(self) -> config.Config:
        """For config.json."""
        roots = (file.parents[place.count("/")] for place, file in self.modules.items())
        return {"modules": list(self.modules), "module_folders": sorted(set(map(str, roots)))}


def of_command(args: RunArgs) -> Code:
    words = [word for _, word in named_in(learning_settings(args))]
    script = config.script_of(args)
    return Code(script, users_modules(script, words))


def named_in(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each flag and word that names a module."""
    named = []
    for name, value in sorted(settings.items()):
        for word in value if isinstance(value, tuple | list) else [value]:
            if name in ("env_id", "env_wrappers"):
                name_alone = _REGISTERED.sub("", str(word)) if name == "env_id" else str(word)
                is_code = ":" in name_alone
            else:
                is_code = isinstance(word, str) and bool(modules_named_by([word]))
            named += [(name, word)] * is_code
    return named


def of_run(run_dir: Path, described: config.Config) -> Code:
    modules = {place: run_dir / FOLDER / place for place in described.get("modules", [])}
    return Code(run_dir / described["script"], modules, run_dir / FOLDER if modules else None)


def fingerprints_of_model(
    run_dir: Path, described: config.Config, noted: dict[str, str] | None
) -> dict[str, str]:
    """`noted` are those in its file, if it has any."""
    return (
        noted
        or migrate.code_of_format_1_models(described)
        or of_run(run_dir, described).fingerprints()
    )


def scripts_with(run_dir: Path, wanted: str) -> list[Path]:
    """The run's copies that have this fingerprint."""
    return [path for path in sorted(run_dir.glob("*.py")) if fingerprint(path) == wanted]


def of_model(run_dir: Path, described: config.Config, noted: dict[str, str] | None) -> Code:
    """The version in the run's folder that trained it."""
    wanted = fingerprints_of_model(run_dir, described, noted)
    script = next(iter(scripts_with(run_dir, wanted[""])), None)
    for folder in [run_dir / FOLDER, *sorted(run_dir.glob(f"{FOLDER}_earlier_*"))]:
        modules = {place: folder / place for place in wanted if place}
        if script and Code(script, modules).fingerprints() == wanted:
            return Code(script, modules, folder if modules else None)
    raise UsageError(
        f"{run_dir} no longer holds the code that trained this model. To evaluate it with other "
        "code, use --evaluate with a script of another name, or `load` with script="
    )


def changes(run_dir: Path, described: config.Config, now: Code) -> list[str]:
    """The files that do something else than the run's copies, and the data that has changed."""
    theirs, ours = of_run(run_dir, described).fingerprints(), now.fingerprints()
    names = sorted({*theirs, *ours}) if migrate.lists_modules(described) else [""]
    edited = [name or now.script.name for name in names if theirs.get(name) != ours.get(name)]
    return edited + changed_inputs(described.get("inputs", {}))


def keep(run_dir: Path, now: Code) -> None:
    """Copy it into the run's folder, beside any earlier version."""
    copy = run_dir / now.script.name
    if copy.exists() and copy.read_bytes() != now.script.read_bytes():
        files.set_aside(copy, "earlier")
    if not copy.exists():
        files.copy(now.script, copy)

    kept = run_dir / FOLDER
    there = {p.relative_to(kept).as_posix(): p.read_bytes() for p in importable_in(kept)}
    if there == {place: file.read_bytes() for place, file in now.modules.items()}:
        for place, file in now.modules.items():
            if files.is_private(file):  # perhaps only since the copy was made
                (kept / place).chmod(0o600)
        return
    partial = run_dir / f"{files.PARTIAL}{FOLDER}"
    shutil.rmtree(partial, ignore_errors=True)
    for place, file in now.modules.items():
        (partial / place).parent.mkdir(parents=True, exist_ok=True)
        files.copy(file, partial / place)
    if kept.exists():
        files.set_aside(kept, "earlier")
    if now.modules:
        partial.rename(kept)


def importable_in(folder: Path) -> list[Path]:
    """All its files, but for Python's own caches and what editors hide there."""
    walk = os.walk(folder, followlinks=True)
    paths = [Path(parent, name) for parent, _, names in walk for name in names]
    left_out = (".", "__pycache__")
    return [
        p for p in paths if not any(x.startswith(left_out) for x in p.relative_to(folder).parts)
    ]


def is_as_in(folders: list[str], kept: Code) -> bool:
    """Whether an import from these folders would give a run's modules as they were."""

    def is_intact(place: str, copy: Path) -> bool:
        found = (fingerprint(Path(folder, place)) for folder in folders)
        return next(filter(None, found), "") == fingerprint(copy)

    return all(is_intact(*module) for module in kept.modules.items())


def have_changed(names: list[str]) -> str:
    """For a message."""
    listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
    return f"{listed} {'have' if names[1:] else 'has'} changed"


# The user's modules that a script imports, found without running any of them

# An unedited replay.py is a part of the library, so that an upgrade starts no run anew.
SHIPPED_REPLAY = "be6cbf5d9e9dc39b"  # its fingerprint, which a test keeps true
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_MODULE_AND_NAME = re.compile(r"\s*([^\W\d][\w.]*):[\w./-]+\s*")  # as in --env-id module:Name

Modules = dict[str, Path]  # for each place, such as "games/maze.py", the file


def users_modules(script: Path, words: Iterable[str]) -> Modules:
    """Also those that are imported inside functions, and those that the `words` of flags name."""
    return imported_by([*_names_in(script, package=""), *modules_named_by(words)], script)


def module_name(place: str) -> str:
    return place.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imported_by(names: Iterable[str], script: Path) -> Modules:
    """The user's modules that the script would get by importing these."""
    folders = [str(script.parent), *sys.path, os.getcwd()]
    waiting = list(names)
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


def _names_in(file: Path, package: str) -> tuple[str, ...]:
    return _names_in_source(file.read_bytes(), package)


@functools.lru_cache(maxsize=64)  # each of many seeds asks
def _names_in_source(source: bytes, package: str) -> tuple[str, ...]:
    return tuple(_imported_names(syntax_tree(source) or ast.Pass(), package))


def _imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    """All that may be a module. `from a import b` gives a.b, of which a is a part."""
    for node in ast.walk(tree):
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
                yield from modules_named_by([word])


def modules_named_by(words: Iterable[str]) -> list[str]:
    matches = (_MODULE_AND_NAME.fullmatch(word.rpartition("=")[2].strip("'\"")) for word in words)
    return [match[1] for match in matches if match]


def _files_of(name: str, folders: list[str]) -> Iterator[tuple[str, Path]]:
    """Those that `import name` runs: of its packages, and its own."""
    parts = name.split(".")
    if parts[0] in ("frugalrl", "__main__") or not parts[0].isidentifier():
        return
    for depth, part in enumerate(parts):
        spec = PathFinder.find_spec(part, folders) or (None if depth else _editable(part))
        if spec is None or (spec.origin and is_installed(Path(spec.origin))):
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


def is_installed(file: Path) -> bool:
    is_from_pip = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_from_pip or file.resolve().is_relative_to(_STANDARD_LIBRARY)


def _is_shipped(place: str, file: Path) -> bool:
    return place == "replay.py" and fingerprint(file) == SHIPPED_REPLAY


# The files that the flags name, such as a data set or the source of --init-from

MAX_INPUT_BYTES = 10**9  # of one input; past these, only sizes and names count
MAX_INPUT_FILES = 10_000
# Other runs may write into such a folder, and a key may be replaced.
_OUTPUT_FOLDER = re.compile(r"(^|_)(logs?|logdir|out|outputs?|save|cache|te?mp|results?)(_|$)")
_KEY_FILE = re.compile(r"(^|_)(key|token)_(file|path)$")
_NAME_CODE = ("env_id", "env_wrappers", "init_from")

Inputs = dict[str, str]  # for each path as it was typed, a hash of its content


def inputs_of(args: RunArgs) -> Inputs:
    paths = list(_paths_in_flags(args))
    if source := args.init_from:
        is_run = (Path(source).expanduser() / config.NAME).exists()
        paths += [f"{source}/checkpoints", f"{source}/best_model.npz"] if is_run else [source]
    return {path: found for path in paths if (found := input_fingerprint(path))}


def changed_inputs(stored: Inputs) -> list[str]:
    """One that is gone has not changed: a run that needs it will say so."""
    return [path for path, then in stored.items() if input_fingerprint(path) not in (then, "")]


def input_fingerprint(typed: str) -> str:
    """It is empty where there is nothing to read."""
    with suppress(OSError, ValueError, RuntimeError):
        path = Path(typed).expanduser()
        if path.name == "checkpoints" and (kept := list(path.glob("[0-9]*-step-*/state.npz"))):
            path = max(kept)  # the newest
        hashed, room = hashlib.sha256(), MAX_INPUT_BYTES
        for file in (found := list(itertools.islice(_files_in(path), MAX_INPUT_FILES))):
            status = file.stat()
            hashed.update(os.fsencode(f"{file.relative_to(path)} {status.st_size}"))
            if status.st_size <= room:
                room -= status.st_size
                hashed.update(_content(file.resolve(), status.st_ctime_ns, status.st_size))
        return hashed.hexdigest()[:16] if found else ""
    return ""


def _paths_in_flags(args: RunArgs) -> Iterator[str]:
    for name, value in stored_settings(args, only_learning=True).items():
        for word in value if isinstance(value, tuple) else [value]:
            if name in _NAME_CODE or not isinstance(word, str | Path):
                continue
            key, _, text = str(word).partition("=") if name == "env_kwargs" else (name, "", word)
            is_output = _OUTPUT_FOLDER.search(key) and os.path.isdir(text)
            if not (is_output or _KEY_FILE.search(key)):
                pieces = [str(text), *re.split(r"\s*[][(){},'\"]+\s*", str(text))]
                yield from (piece for piece in pieces if re.search(r"[^\W\d]|[./].*/", piece))


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif not Path.cwd().is_relative_to(path.resolve()):  # which would hold everything
        for folder, subfolders, names in os.walk(path):
            subfolders[:] = sorted(x for x in subfolders if not x.startswith((".", "__pycache__")))
            yield from filter(Path.is_file, (Path(folder, x) for x in sorted(names) if x[0] != "."))


@functools.lru_cache(maxsize=4 * MAX_INPUT_FILES)
def _content(file: Path, changed_at: int, size: int) -> bytes:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").digest()
