"""The files that a run's flags name, such as a data set or the source of --init-from."""

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from frugalrl.flags import RunArgs, stored_settings
from frugalrl.storage.checkpoints import Checkpoints

MAX_BYTES, MAX_FILES = 10**9, 10_000  # of one input; past the first, only sizes and names count
# Other runs may write into such a folder, and a key may be replaced.
_OUTPUT_FOLDER = re.compile(r"(^|_)(logs?|logdir|out|outputs?|save|cache|te?mp|results?)(_|$)")
_KEY_FILE = re.compile(r"(^|_)(key|token)_(file|path)$")
_NAME_CODE = ("env_id", "env_wrappers", "init_from")

Inputs = dict[str, str]  # for each path as it was typed, a hash of its content


def of_command(args: RunArgs) -> Inputs:
    paths = list(_paths_in_flags(args))
    if source := args.init_from:
        is_run = Path(source).expanduser().is_dir()
        paths += [f"{source}/checkpoints", f"{source}/best_model.npz"] if is_run else [source]
    return {path: found for path in paths if (found := fingerprint(path))}


def changed(stored: Inputs) -> list[str]:
    """One that is gone has not changed: a run that needs it will say so."""
    return [path for path, then in stored.items() if fingerprint(path) not in (then, "")]


def fingerprint(typed: str) -> str:
    """It is empty where there is nothing to read."""
    with suppress(OSError, ValueError, RuntimeError):
        path = Path(typed).expanduser()
        if path.name == "checkpoints" and (kept := Checkpoints(path).kept()):
            path = kept[0].path / "state.npz"
        hashed, room = hashlib.sha256(), MAX_BYTES
        for file in (found := list(itertools.islice(_files_in(path), MAX_FILES))):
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


@functools.lru_cache(maxsize=4 * MAX_FILES)
def _content(file: Path, changed_at: int, size: int) -> bytes:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").digest()
