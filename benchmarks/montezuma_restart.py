"""Whether the games of four A3C workers go on after a restart, deep in Montezuma's Revenge.

    python benchmarks/montezuma_restart.py

An untrained agent stays in the first room. So each game first follows a fixed route, some as far as
the key and most through the door, and only then the agent's own actions.
"""

import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import numpy as np
from harness import print_machine

import a3c_pseudocount as a3c

ROUTE = [  # found by a search in the emulator
    int(digit, 16)
    for digit in "22222222bbbbbbb3333b5555555555555ccccccccccc4440cccccccccccccc222222222cccccccc4"
    "444433332222222222c3333333333bbbbbbbb33333333cccccccccc00bbb00000000555b33333333000000ccc33333"
    "333333cc33333333333333"
]
GUIDED_STEPS = np.array([40, 80, 120, *[len(ROUTE)] * 5])  # of a worker's eight games
STOP_AT = 32 * 320
LIVES_BYTE = 58

Game = tuple[int, int, float, bytes]  # room, lives, score, and all the console's memory


class Guided:
    def __init__(self, envs: Any) -> None:
        self._envs = envs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def step(self, actions: np.ndarray) -> Any:
        steps = self._envs._lengths
        route = np.take(ROUTE, steps, mode="clip")
        return self._envs.step(np.where(steps < GUIDED_STEPS, route, actions))


def games_of(envs: Any) -> list[Game]:
    return [
        (int(ram[a3c.ROOM_BYTE]), int(ram[LIVES_BYTE]), float(score), ram.tobytes())
        for ram, score in zip(envs.ram, envs._scores, strict=True)
    ]


def train(run_dir: str, steps: int) -> tuple[list[Game], list[Game]]:
    """Until a SIGTERM after this many more steps. Returns the games at the start and at the end."""
    work, last, jobs = a3c.work, {}, []
    first: dict[int, Any] = {}

    def watched(args: a3c.Args, envs: Any, state: Any, worker: a3c.Worker) -> Any:
        first.setdefault(envs._seeds[0], games_of(envs))
        guided: Any = Guided(envs)
        result = work(args, guided, state, worker)
        last[envs._seeds[0]] = games_of(envs)
        jobs.append(args.num_steps * args.num_envs)
        if sum(jobs) >= steps and len(last) == args.num_workers:
            signal.raise_signal(signal.SIGTERM)
        return result

    with patch.object(a3c, "work", watched), suppress(SystemExit):
        a3c.train(a3c.Args(env_id="MontezumaRevengeDeterministic-v4", run_dir=run_dir))
    before, after = ([game for seed in sorted(x) for game in x[seed]] for x in (first, last))
    return before, after


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        _, stopped = train(folder, STOP_AT)
        resumed, _ = train(folder, 1)
    print("| Room | Lives | Score | Games at the stop | Games at the resume |")
    counts = [Counter(game[:3] for game in games) for games in (stopped, resumed)]
    for kind in sorted(counts[0] | counts[1]):
        print("|", " | ".join(map(str, [*kind, counts[0][kind], counts[1][kind]])), "|")
    alike = sum(before == after for before, after in zip(stopped, resumed, strict=True))
    print(f"{alike} of {len(stopped)} games have the same score and the same 128 bytes of memory.")
    sys.exit(alike != len(stopped))
