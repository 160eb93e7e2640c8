"""Reads the TensorBoard folders of CleanRL and Stable-Baselines3."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from frugalrl import credentials
from frugalrl.storage import folder
from frugalrl.tools.reports import logs

CLEANRL_TAG = "charts/episodic_return"  # for each episode
SB3_TAG = "rollout/ep_rew_mean"  # a mean of the last 100 already
_SETTINGS_TAG = "hyperparameters/text_summary"
_BOOKKEEPING = re.compile("exp_name|track|cuda|torch_.*|wandb_.*|hf_.*|capture_video|.*_model")


class Baseline(NamedTuple):
    name: str
    settings: dict[str, Any]  # with env_id and seed
    returns: np.ndarray  # [points, 3]: step, wall time and return
    is_smoothed: bool


def read(path: Path, find_task: Callable[[Path], str], notes: list[str]) -> Baseline | None:
    """None if it has no returns. `find_task` is asked where the events do not say."""
    points: dict[str, list[tuple[float, ...]]] = {CLEANRL_TAG: [], SB3_TAG: []}
    settings: dict[str, Any] = {}
    seconds = 0.0  # of the earlier files
    for file in sorted(path.glob(f"{folder.EVENTS}*")):
        began = latest = 0.0
        for event in logs.events(file, notes):
            began, latest = began or event.wall_time, event.wall_time
            for value in event.summary.value:
                if value.tag in points:
                    number = next(iter(value.tensor.float_val), value.simple_value)
                    points[value.tag].append((event.step, seconds + latest - began, number))
                elif value.tag == _SETTINGS_TAG:
                    settings = _settings(value.tensor.string_val[0].decode())
        seconds += latest - began

    if points[SB3_TAG]:
        name, _, number = path.resolve().name.rpartition("_")
        name, seed = (
            (name, int(number)) if name and number.isdecimal() else (path.resolve().name, 1)
        )
        env_id = find_task(path)
        name = f"SB3 {name.replace(env_id, '').strip('_- ')}".strip()
        return Baseline(name, {"env_id": env_id, "seed": seed}, _table(points[SB3_TAG]), True)
    if not points[CLEANRL_TAG]:
        return None
    match path.resolve().name.split("__"):
        case [env_id, name, number, _] if number.isdecimal():
            settings = {"env_id": env_id, "exp_name": name, "seed": int(number)} | settings
    name = f"CleanRL {settings.get('exp_name', path.resolve().name)}"
    settings = {key: value for key, value in settings.items() if not _BOOKKEEPING.fullmatch(key)}
    settings["env_id"] = str(settings.get("env_id") or find_task(path))
    return Baseline(name, {"seed": 1} | settings, _table(points[CLEANRL_TAG]), False)


def _settings(markdown: str) -> dict[str, Any]:
    settings = dict(re.findall(r"^\|(\w+)\|(.*)\|$", markdown, re.M)[1:])  # under the heading
    for name, text in settings.items():
        with suppress(ValueError, SyntaxError):
            if isinstance(value := ast.literal_eval(text), int | float | None):
                settings[name] = value
    return credentials.hidden_settings(settings)


def _table(points: list[tuple[float, ...]]) -> np.ndarray:
    table = np.array(sorted(points, key=lambda point: point[0]))
    return table[np.isfinite(table[:, 2])]
