"""The task of another library's run whose events do not record it."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from frugalrl.errors import UsageError
from frugalrl.tools.reports import score_files
from frugalrl.tools.reports.atari_scores import RANDOM_AND_HUMAN

_ENV_ID = re.compile(r"[A-Za-z][A-Za-z0-9]*-v\d+")


def find(path: Path, given: Mapping[Path, str], env_ids: Collection[str], notes: list[str]) -> str:
    """`given` is the user's word for resolved folders, and `env_ids` are the report's tasks."""
    for folder in (real := path.resolve(), *real.parents):
        if folder in given:
            return given[folder]
    if len(found := _in_monitor_files(path)) == 1:
        return found.pop()
    if not found and len(found := _in_names(real, env_ids)) == 1:
        notes.append(f"{path} counts as a run on {min(found)}, which its path names.")
        return found.pop()
    doubt = f"may be {' or '.join(sorted(found))}" if found else "is not in its files or its path"
    raise UsageError(f"Left out {path}: its task {doubt}. Add --baseline-task {path} ENV_ID")


def _in_monitor_files(path: Path) -> set[str]:
    """Stable-Baselines3's Monitor begins each with # and a line of JSON."""
    found = set()
    for file in path.glob("*monitor.csv"):
        with suppress(ValueError, KeyError, TypeError), file.open("rb") as lines:
            found.add(str(json.loads(lines.readline()[1:])["env_id"]))
    return found - {"None"}


def _in_names(path: Path, env_ids: Collection[str]) -> set[str]:
    """Only ids that are known to be tasks, as a folder may as well be called results-v2."""
    names, found = "/".join(path.parts[-4:]), set()
    for env_id in env_ids:
        if re.search(rf"(?<![^\W_]){re.escape(_bare(env_id))}(?![^\W_])", names):
            found.add(env_id)
    others = set(_ENV_ID.findall(names)) - set(map(_bare, found))
    return found | set(filter(_is_registered, others))


def _is_registered(name: str) -> bool:
    import gymnasium  # slow to import, and most reports do without

    return name in gymnasium.registry or score_files.atari_game(name) in RANDOM_AND_HUMAN


def _bare(env_id: str) -> str:
    return re.split("[/:]", env_id)[-1]
