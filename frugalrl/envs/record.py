"""Each environment's seed and its actions since, from which a resumed run rebuilds it.

To keep that short, each gets a new seed when its first game of a new period ends. Seeds go by
number: 0 for the first ones, and else the round in which their period began.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

MAX_ROUNDS, MAX_BYTES = 100_000, 128 * 2**20  # beyond these an episode is not rebuilt


class SavedRecord(NamedTuple):
    round: int
    seed_numbers: np.ndarray  # [envs], as are the next three
    seeded_at: np.ndarray  # a round
    first_checksums: np.ndarray  # of the observations that the seeds gave
    last_checksums: np.ndarray  # of the environments as they are now
    actions: np.ndarray  # [rounds, envs, ...], from the earliest of `seeded_at`


class Record:
    def __init__(self, period: int, seed_number: int, first: Sequence[np.ndarray]) -> None:
        """`first` are the arrays of the observations that the seeds of that number gave."""
        count = len(first[0])
        self._period, self._round = period, seed_number
        self._seed_numbers = np.full(count, seed_number)
        self._seeded_at = np.full(count, seed_number)
        self._first_checksums = checksums(first, range(count))
        self._is_any_due = False
        self._actions = np.zeros(0)  # a row for each of the last rounds, then room for more
        self._rows = 0

    @property
    def due_number(self) -> int:
        return self._round - self._round % self._period

    @property
    def is_due(self) -> np.ndarray:
        """Which environments get the seeds of `due_number` for their next game."""
        return self._seed_numbers < self.due_number

    def begin_step(self, actions: np.ndarray) -> bool:
        """Returns whether a period begins with this step."""
        if self._rows == len(self._actions):
            self._make_room(actions)
        if actions.dtype != self._actions.dtype:  # a warm-up's random actions may have fewer bits
            dtype = np.result_type(self._actions, actions)
            self._actions = self._actions.astype(dtype, copy=False)
        self._actions[self._rows] = actions
        begins_period = self._round % self._period == 0
        self._is_any_due |= begins_period
        return begins_period

    def end_step(self, game_over: np.ndarray, after_resets: Sequence[np.ndarray]) -> None:
        if self._is_any_due and game_over.any():
            seeded = np.flatnonzero(game_over & self.is_due)
            self._seed_numbers[seeded], self._seeded_at[seeded] = self.due_number, self._round + 1
            self._first_checksums[seeded] = checksums(after_resets, seeded)
            self._is_any_due = bool(self.is_due.any())
        self._round += 1
        self._rows += 1

    def saved(self, last_checksums: np.ndarray) -> SavedRecord | None:
        """None if an episode has outgrown the limits."""
        needed = int(self._round - self._seeded_at.min())
        if needed > min(self._rows, self._most_rows()):
            return None
        return SavedRecord(
            round=self._round,
            seed_numbers=self._seed_numbers.copy(),
            seeded_at=self._seeded_at.copy(),
            first_checksums=self._first_checksums.copy(),
            last_checksums=last_checksums,
            actions=self._actions[self._rows - needed : self._rows].copy(),
        )

    def load(self, saved: SavedRecord) -> None:
        self._round, self._seed_numbers = int(saved.round), saved.seed_numbers
        self._seeded_at, self._first_checksums = saved.seeded_at, saved.first_checksums
        self._actions, self._rows = saved.actions, len(saved.actions)
        self._is_any_due = True

    def _most_rows(self) -> int:
        return min(MAX_ROUNDS, MAX_BYTES // max(self._actions[:1].nbytes, 1))

    def _make_room(self, row: np.ndarray) -> None:
        ages = self._round - self._seeded_at
        needed = int(ages[ages <= min(self._rows, self._most_rows())].max(initial=0))
        kept = self._actions[self._rows - needed : self._rows].reshape(needed, *row.shape)
        room = np.zeros((needed // 2 + 64, *row.shape), row.dtype)
        self._actions, self._rows = np.concatenate([kept, room]) if needed else room, needed


def checksums(arrays: Sequence[np.ndarray], envs: Iterable[int]) -> np.ndarray:
    """One for each of these rows, over all the arrays."""
    rows = (b"".join(array[env].tobytes() for array in arrays) for env in envs)
    return np.fromiter(map(zlib.crc32, rows), np.uint32)
