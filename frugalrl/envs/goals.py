"""Rewards for goals that were not the episode's own, as hindsight replay needs them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from frugalrl.envs.spec import leaves_of, tree_of
from frugalrl.errors import UsageError

_MAZE_GOAL_RADIUS = 0.45


def of_envpool(task: str, config: Mapping[str, Any]) -> Callable[..., np.ndarray]:
    """envpool keeps its own to itself."""
    if not task.startswith(("Fetch", "HandReach", "PointMaze")):
        raise UsageError(
            f"--env-id {task}: envpool has no compute_reward, and ours covers only the Fetch, "
            "HandReach and PointMaze tasks"
        )
    is_sparse = config["reward_type"] == "sparse"

    def reward(achieved_goal: Any, desired_goal: Any) -> np.ndarray:
        distance = np.linalg.norm(np.asarray(achieved_goal, float) - desired_goal, axis=-1)
        if task.startswith("PointMaze"):
            return distance <= _MAZE_GOAL_RADIUS if is_sparse else np.exp(-distance)
        return np.where(distance > config["distance_threshold"], -1, 0) if is_sparse else -distance

    return reward


class OwnReward:
    """An environment's `compute_reward` on batches, also if it was written for one goal."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._takes_batches: bool | None = None

    def __call__(self, achieved_goal: Any, desired_goal: Any) -> np.ndarray:
        arguments: tuple[Any, ...] = achieved_goal, desired_goal, {}  # the replay keeps no info
        count = len(next(leaves_of(achieved_goal))[1])
        takes_batches = self._takes_batches
        if takes_batches is None:
            takes_batches = self._agrees_with_rows(arguments, count)
            self._takes_batches = takes_batches if count > 1 else None  # one row proves nothing
        if takes_batches:
            return np.reshape(self._function(*arguments), count)
        return self._by_rows(arguments, count)

    def _agrees_with_rows(self, arguments: tuple[Any, ...], count: int) -> bool:
        try:
            together = np.reshape(self._function(*arguments), count)
        except Exception:  # if it fails on rows too, that error is the one to show
            return False
        try:
            return np.allclose(together, self._by_rows(arguments, count), atol=1e-6)
        except Exception:  # written for batches only
            return True

    def _by_rows(self, arguments: tuple[Any, ...], count: int) -> np.ndarray:
        *goals, info = arguments
        rewards = []
        for row in range(count):
            pair = [tree_of((path, x[row]) for path, x in leaves_of(goal)) for goal in goals]
            rewards.append(self._function(*pair, info))
        return np.reshape(rewards, count)
