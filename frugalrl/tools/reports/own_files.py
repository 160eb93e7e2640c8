"""Puts a report's files in a folder, and replaces or deletes only what a report wrote there."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from frugalrl.errors import UsageError
from frugalrl.storage import files

LIST = ".frugalrl-report.json"  # the digests that each file has while it is as it was written
_MOST_NAMED = 5


def renew(out: Path, contents: Mapping[str, bytes]) -> None:
    """Writes nothing if a file is in the way. What is left of an earlier report is removed."""
    new = {name: [_digest(content)] for name, content in contents.items()}
    listed = _listed(out)
    ours = {}
    for name in set(os.listdir(out)) & {*listed, *new}:
        digests = [*listed.get(name, []), *new.get(name, [])]
        if (found := _digest_of_file(out / name)) in digests:
            ours[name] = [found]
    if in_the_way := [name for name in new if os.path.lexists(out / name) and name not in ours]:
        raise UsageError(_refusal(out, sorted(in_the_way)))

    # With both digests, a report that is cut off here can still be renewed.
    files.write_json(out / LIST, {n: ours.get(n, []) + new.get(n, []) for n in ours | new})
    for name, content in contents.items():
        files.write(out / name, content)
    for name in ours.keys() - new.keys():
        (out / name).unlink()
    files.write_json(out / LIST, new)


def _listed(out: Path) -> dict[str, list[str]]:
    with suppress(FileNotFoundError, ValueError, AttributeError, TypeError):
        return {name: list(own) for name, own in json.loads((out / LIST).read_bytes()).items()}
    return {}


def _digest_of_file(path: Path) -> str:
    """A report writes no links and no folders."""
    return _digest(path.read_bytes()) if path.is_file() and not path.is_symlink() else ""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _refusal(out: Path, names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    named = ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
    return (
        f"nothing was written, as the report would replace {named} in {out}, which you made or "
        "edited, or an earlier release wrote. Move or delete what is in the way, or give "
        "report.py another --out."
    )
