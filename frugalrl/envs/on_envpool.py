"""Environments run by envpool."""

import functools
import importlib
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np

from frugalrl.envs import atari, one_core
from frugalrl.envs.base import Envs, Outcome, hashed_seeds


@functools.cache
def _envpool() -> Any:
    """envpool with no family loaded. A plain import loads all: that takes 3 s and needs libEGL."""
    if "envpool" not in sys.modules:
        sys.modules["envpool.entry"] = ModuleType("envpool.entry")
        try:
            importlib.import_module("envpool")
        finally:
            del sys.modules["envpool.entry"]  # `import envpool.entry` still loads the rest
    return sys.modules["envpool"]


def family_ids(family: str) -> list[str]:
    """Load one family of environments, such as "atari" or "mujoco.gym", and list its ids."""
    specs = _envpool().registration.registry.specs
    importlib.import_module(f"envpool.{family}.registration")
    return [task for task, (module, *_) in specs.items() if module == f"envpool.{family}"]


class EnvpoolEnvs(Envs):
    def __init__(
        self,
        task: str,
        seeds: list[int],
        time_limit: int | None,
        render: bool,
        atari_protocol: atari.Protocol | None = None,
        episodic_life: bool = False,
    ) -> None:
        options: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
        protocol = f"{task} on envpool"
        if atari_protocol is not None:
            assert atari_protocol.frame_skip is not None
            time_limit = time_limit or atari.MAX_FRAMES // atari_protocol.frame_skip
            protocol = atari_protocol.describe(task.removesuffix("-v5"), episodic_life)
            options |= {
                "repeat_action_probability": atari_protocol.sticky,
                "frame_skip": atari_protocol.frame_skip,
                "noop_max": 30 if atari_protocol.random_start else 1,  # 0 crashes envpool
                "use_fire_reset": atari_protocol.random_start,
                "episodic_life": episodic_life,
                "img_height": atari_protocol.frame_size[0],
                "img_width": atari_protocol.frame_size[1],
                "stack_num": atari_protocol.stack,
            }
        if time_limit is not None:
            options["max_episode_steps"] = time_limit
        self._seeds = seeds
        # Atari steps are long, and overlap with updates.
        self._shares_core = len(seeds) == 1 and atari_protocol is None and sys.platform == "linux"
        self._stepping: AbstractContextManager[None] = nullcontext()
        self._make = functools.partial(_envpool().make_gymnasium, task, **options)
        obs, action_space = self._start(seeds)
        time_limit = self._pool.config["max_episode_steps"]
        is_atari = atari_protocol is not None
        super().__init__(obs, action_space, time_limit, protocol, is_atari)
        self.are_light = obs[0].size <= 8  # classic control, and the smallest simulations

    @property
    def ram(self) -> np.ndarray:
        return self._console["ram"].copy() if self.is_atari else super().ram

    def render(self) -> np.ndarray:
        return self._pool.render([0])[0]

    def close(self) -> None:
        self._pool.close()

    def _start(self, seeds: list[int]) -> tuple[np.ndarray, Any]:
        before = one_core.native_threads() if self._shares_core else set()
        self._pool = self._make(num_envs=len(seeds), seed=seeds)
        if self._shares_core:
            self._stepping = one_core.SharedCore(one_core.native_threads() - before)
        with warnings.catch_warnings():  # about the spaces that envpool builds on first use
            warnings.filterwarnings("ignore", ".*precision lowered")
            obs, self._console = self._pool.reset()
            return _joined(obs), self._pool.action_space

    def _restart(self, snapshot: Any, step: int) -> np.ndarray:
        self._pool.close()
        return self._start(hashed_seeds([*self._seeds, step], self.num_envs))[0]

    def _step(self, actions: np.ndarray) -> Outcome:
        with self._stepping:
            next_obs, rewards, terminated, truncated, info = self._pool.step(actions)
        game_over = has_ended = terminated | truncated
        obs = next_obs = _joined(next_obs)
        if self.is_atari:
            game_over = (info["terminated"] > 0) | truncated
            self.lost_life = info["lives"] < self._console["lives"]
            self._console = {name: info[name].copy() for name in ("lives", "ram")}
        if len(ended := has_ended.nonzero()[0]):
            # The step after an end only resets, so take it now. `reset` would restart the whole
            # game after a lost life.
            first_obs, *_, reset_info = self._pool.step(actions[ended], ended)
            obs = next_obs.copy()
            obs[reset_info["env_id"]] = _joined(first_obs)
            for name in self._console if self.is_atari else ():
                self._console[name][reset_info["env_id"]] = reset_info[name]
        return Outcome(next_obs, rewards, terminated, truncated, game_over, obs)


def _joined(obs: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
    """dm_control's observations are dicts. Their parts are joined in the order of their names."""
    if not isinstance(obs, dict):
        return obs
    return np.concatenate([part.reshape(len(part), -1) for _, part in sorted(obs.items())], axis=1)
