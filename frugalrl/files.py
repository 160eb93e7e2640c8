"""The names of a run's files, and writes that leave either the old file or the new one."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from frugalrl.errors import UsageError

BEST_MODEL = "best_model.npz"
FINAL_MODEL = "final_model.npz"
METRICS = "metrics.jsonl"
EVENTS = "events.out.tfevents."
SUMMARY = "summary.json"
ERROR = "traceback.txt"
CHECKPOINTS = "checkpoints"
LOCK = ".lock"
PARTIAL = ".partial-"  # before the name of what is being written


def typed_path(text: str) -> Path:
    return Path(text).expanduser()


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "-", text)


def make_folder(path: Path, named_by: str) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{named_by}: cannot make the folder {path}: {error.strerror}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which is synced and moved into place afterwards."""
    partial = path.with_name(PARTIAL + path.name)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write(path, json.dumps(content, indent=2, default=str).encode() + b"\n")


def copy(source: Path, target: Path) -> None:
    """The copy is no more open to others than its source."""
    with replacing(target) as partial:
        partial.unlink(missing_ok=True)
        partial.touch(mode=source.stat().st_mode & 0o777 | 0o600)
        shutil.copyfile(source, partial)


def is_private(path: Path) -> bool:
    return not path.stat().st_mode & 0o044


def set_aside(path: Path, word: str) -> None:
    """Rename it to the first free NAME_WORD_N."""
    names = (path.with_stem(f"{path.stem}_{word}_{n}") for n in itertools.count(1))
    path.rename(next(name for name in names if not name.exists()))
