"""Sorts runs into tasks, and those of a task into the settings that differ."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from frugalrl.flags import as_one_word, flag
from frugalrl.storage import config
from frugalrl.tools.reports.reading import Record

_NAMES = ("script", "exp_name", "preset")  # these say more in a label than the flags behind them
_ACTORS = ("num_actors", "chunk_steps", "free_actors")  # as a run last had them


class Setting(NamedTuple):
    values: dict[str, Any]  # of the task's columns that its script has
    label: str
    runs: list[Record]  # one for each seed


class Task(NamedTuple):
    """Scores are comparable only within one."""

    env_id: str
    columns: list[str]  # the settings that differ
    common: dict[str, Any]
    settings: list[Setting]
    label_title: str  # what the labels are values of, if they are bare values


def by_task(runs: Sequence[Record]) -> tuple[list[Task], list[str]]:
    """Also a note for each run that is left out because it repeats another."""
    grouped: dict[str, list[Record]] = defaultdict(list)
    for run in runs:
        grouped[run.config["settings"]["env_id"].strip()].append(run)
    notes: list[str] = []
    return [_task(name, grouped[name], notes) for name in sorted(grouped, key=_order)], notes


def title(column: str) -> str:
    return flag(column).removeprefix("--")


def _task(env_id: str, runs: list[Record], notes: list[str]) -> Task:
    described = {run: _values(run) for run in runs}
    seen: dict[str, set[str]] = defaultdict(set)
    for values in described.values():
        for name, value in values.items():
            seen[name].add(repr(value))
    if len(seen["source"]) <= len(seen["script"]):  # no script has two texts
        del seen["source"]
    columns = sorted((name for name in seen if len(seen[name]) > 1), key=lambda n: n == "source")
    merged = {name: value for values in described.values() for name, value in values.items()}
    common = {n: merged[n] for n in seen if n not in columns and n != "source"}

    groups: dict[Any, dict[int, Record]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: -run.steps):
        key = tuple(_order(described[run].get(name)) for name in columns)
        if (kept := groups[key].setdefault(run.config["settings"]["seed"], run)) is not run:
            notes.append(f"Left out {run.path}: it has the settings and seed of {kept.path}")
    seeds = [[groups[key][seed] for seed in sorted(groups[key])] for key in sorted(groups)]
    rows = [{n: v for n in columns if (v := described[s[0]].get(n, ...)) != ...} for s in seeds]
    named = _worth_naming(columns, rows)
    bare = named if len(named) == 1 else _NAMES

    def label(row: dict[str, Any]) -> str:
        row = {n: v for n, v in row.items() if v is not None or n not in _NAMES or not named[1:]}
        words = [f"{title(n)}=" * (n not in bare) + as_one_word(row[n]) for n in named if n in row]
        return ", ".join(words) or Path(merged["script"]).stem

    settings = [Setting(row, label(row), own) for row, own in zip(rows, seeds, strict=True)]
    return Task(env_id, columns, common, settings, title(named[0]) if len(named) == 1 else "")


def _values(run: Record) -> dict[str, Any]:
    names = {"script": run.config["script"], **run.config["settings"]}
    values = {name: names.get(name) for name in _NAMES} | config.learning_settings(run.config)
    values |= {name: names[name] for name in _ACTORS if name in names}
    del values["seed"], values["env_id"]
    return values | {"source": run.source[:7]}


def _worth_naming(columns: list[str], rows: list[dict[str, Any]]) -> list[str]:
    """Not those that follow from a script's or a preset's name."""

    def kinds(names: list[str]) -> int:
        return len({repr([row.get(name) for name in names]) for row in rows})

    names = [name for name in columns if name in _NAMES]
    return names + [n for n in columns if n not in names and kinds([*names, n]) > kinds(names)]


def _order(value: Any) -> tuple[Any, ...]:
    """Any two of these compare, and numbers do so as numbers, within text too."""
    if value is None:
        return (0,)
    if isinstance(value, int | float):
        return (1, value)
    if isinstance(value, tuple | list):
        return (2, *map(_order, value))
    parts = re.split(r"([0-9]+)", str(value))
    return (3, *[(int(part), part) if i % 2 else (0, part) for i, part in enumerate(parts)])
