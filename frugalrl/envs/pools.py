"""Environments that are spread over several of envpool's pools, and step as if they were in one.

envpool takes seeds only when a pool is made. So an environment gets a new seed by moving to its
place in a newer pool, and a pool is freed when its last environment has left.
"""

from collections.abc import Callable
from typing import Any

import numpy as np


class Pools:
    def __init__(self, open_pool: Callable[[int], Any], count: int) -> None:
        """`open_pool(number)` makes a pool of `count` environments with that number's seeds."""
        self._open_pool, self._all = open_pool, np.arange(count)
        self._pools = {0: open_pool(0)}
        self._numbers = np.zeros(count, int)  # of each environment's pool
        self._next_numbers = self._numbers.copy()  # for its next game
        self._is_held = np.zeros(count, bool)
        self._first: Any = None  # the observations and infos of `start`
        self._groups: list[tuple[Any, np.ndarray]] = []  # each pool, with its environments
        self._regroup()

    @property
    def first_pool(self) -> Any:
        """That of the first environment."""
        return self._pools[self._numbers[0]]

    def start(self, numbers: np.ndarray) -> tuple[Any, Any]:
        """The first observations and infos. Those with number 0 must not have taken a step."""
        moving = np.flatnonzero(numbers)
        self._pools = {0: self._pools[0]} if len(moving) < len(numbers) else {}
        self._groups = []  # so that the old pools' memory is free for the new ones
        self._is_held[:] = False
        self._next_numbers = numbers.copy()
        self._first = self._first or self._pools[0].reset()
        if len(moving):
            first = _joined([_rows(self._first, np.flatnonzero(numbers == 0)), self.reset(moving)])
            self._first = _rows(first, np.argsort(first[1]["env_id"]))
        self._regroup()
        return self._first

    def plan(self, number: int, is_due: np.ndarray) -> None:
        """These environments play their next game in the pool of that number."""
        self._next_numbers[is_due] = number
        self._regroup()

    def hold(self, is_held: np.ndarray) -> None:
        """These stay as `start` left them, whatever their actions."""
        self._is_held = is_held
        self._regroup()

    def step(self, actions: np.ndarray) -> Any:
        if self._is_whole:
            return self._groups[0][0].step(actions)
        for pool, envs in self._groups:
            pool.send(actions[envs], envs)
        results = [pool.recv() for pool, _ in self._groups]
        if len(self._held):
            obs, info = _rows(self._first, self._held)
            no = np.zeros(len(self._held), bool)
            results.append((obs, no.astype(np.float32), no, no, info))
        return _joined(results, self._order)

    def after_ends(self, envs: np.ndarray, actions: np.ndarray, game_over: np.ndarray) -> Any:
        """What follows these episodes' ends, as observations and infos in any order.

        The step after an end only resets. `reset` would restart the whole game after a lost life.
        """
        if self._is_settled:
            return self._groups[0][0].step(actions[envs], envs)[::4]
        moves = game_over[envs] & (self._next_numbers[envs] != self._numbers[envs])
        results = [pool.step(actions[own], own)[::4] for pool, own in self._by_pool(envs[~moves])]
        return _joined([*results, self.reset(envs[moves])] if moves.any() else results)

    def reset(self, envs: np.ndarray) -> Any:
        """Start new games. Returns observations and infos in any order."""
        self._numbers[envs] = self._next_numbers[envs]
        self._pools = {
            number: self._pools[number] if number in self._pools else self._open_pool(number)
            for number in set(self._numbers.tolist())
        }
        self._regroup()
        return _joined([pool.reset(own) for pool, own in self._by_pool(envs)])

    def close(self) -> None:
        """A pool ends its threads only when it is freed."""
        self._pools, self._groups = {}, []

    def _by_pool(self, envs: np.ndarray) -> list[tuple[Any, np.ndarray]]:
        shares = [(pool, envs[self._numbers[envs] == n]) for n, pool in self._pools.items()]
        return [(pool, own) for pool, own in shares if len(own)]

    def _regroup(self) -> None:
        self._groups = self._by_pool(self._all[~self._is_held])
        self._held = self._all[self._is_held]
        self._order = np.argsort(np.concatenate([*(own for _, own in self._groups), self._held]))
        self._is_whole = len(self._groups) == 1 and not len(self._held)
        self._is_settled = self._is_whole and (self._numbers == self._next_numbers).all()


def _joined(trees: Any, order: np.ndarray | None = None) -> Any:
    first = trees[0]
    if len(trees) == 1 and order is None:
        return first
    if isinstance(first, np.ndarray):
        joined = np.concatenate(trees)
        return joined if order is None else joined.take(order, axis=0)
    if isinstance(first, dict):
        return {key: _joined([tree[key] for tree in trees], order) for key in first}
    return tuple([_joined(branches, order) for branches in zip(*trees, strict=True)])


def _rows(tree: Any, rows: np.ndarray) -> Any:
    return _joined([tree], rows)
