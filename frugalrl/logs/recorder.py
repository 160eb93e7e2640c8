"""Turns what a loop reports into rows of the logs: a row for each game, and one each interval."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from frugalrl import errors
from frugalrl.flags import RunArgs
from frugalrl.logs import timing
from frugalrl.logs.terminal import Display
from frugalrl.logs.tracking import Tracker
from frugalrl.storage.progress import Progress

RECENT_RETURNS = 100


class Recorder:
    def __init__(
        self, args: RunArgs, progress: Progress, clock: timing.Clock, tracker: Tracker
    ) -> None:
        self._args, self._progress, self._clock, self.tracker = args, progress, clock, tracker
        self._display = Display(args.total_timesteps, progress.step)
        self._last_row = (progress.step, clock.seconds())
        self._this_round: list[Mapping[str, Any]] = []
        self._last_round: list[Mapping[str, Any]] = []  # a device may still be computing these
        self._scores: list[float] = []  # that the terminal has not shown

    def write(self, row: Mapping[str, float]) -> None:
        wall_time = sum(self._progress.seconds.values()) + self._clock.elapsed()
        self.tracker.log(self._progress.step, wall_time, row)

    def add_episodes(self, episodes: Sequence[Any]) -> None:
        for episode in episodes:
            score, length = episode.score, episode.length
            row = {"charts/episodic_return": score, "charts/episodic_length": length}
            for key, number in getattr(episode, "numbers", {}).items():  # a script may make its own
                row["charts/success" if key == "success" else f"info/{key}"] = number
            self.write(row)
            self._scores.append(score)
            self._progress.longest_episode = max(self._progress.longest_episode, int(length))
            self._progress.recent_returns.append(score)
            del self._progress.recent_returns[:-RECENT_RETURNS]

    def add_to_means(self, values: Mapping[str, Any]) -> None:
        self._this_round.append(values)

    def set_gauges(self, values: Mapping[str, Any]) -> None:
        self._progress.gauges.update(values)

    def end_round(self, waits: bool, more: Callable[[], Mapping[str, float]]) -> None:
        """Unless it `waits`, the round's values are read a round later. `more` adds to a row."""
        step, interval = self._progress.step, self._args.log_interval
        is_last = self._progress.has_reached(self._args.total_timesteps)
        self._read(self._last_round)
        self._last_round, self._this_round = self._this_round, []
        if waits or is_last:
            self._read(self._last_round)
        last_step = self._last_row[0]
        if step // interval > last_step // interval or (is_last and step > last_step):
            self._write_interval(more())
        self._display.advance(step, self._scores)
        self._scores.clear()

    def read_all(self) -> None:
        """Wait for all values, so that a checkpoint holds them, and no broken loss is saved."""
        self._read(self._last_round)
        self._read(self._this_round)
        self._read_gauges()

    def close(self) -> None:
        self._display.close(self._progress.step)

    def _read(self, waiting: list[Mapping[str, Any]]) -> None:
        if not waiting:
            return
        sums, step = self._progress.loss_sums, self._progress.step
        with timing.timed("updates"):
            arrived = jax.device_get(waiting)  # all transfers start before any is awaited
        waiting.clear()
        for values in arrived:
            for name, value in values.items():
                number = _as_number(name, value)
                if not math.isfinite(number) and "loss" in name.rpartition("/")[2]:
                    raise errors.not_finite(f"{name} is {number} at step {step:,}")
                total, count = sums.get(name, (0, 0))
                sums[name] = [total + number, count + 1]

    def _read_gauges(self) -> None:
        gauges = self._progress.gauges
        gauges.update({name: _as_number(name, value) for name, value in gauges.items()})

    def _write_interval(self, more: Mapping[str, float]) -> None:
        progress, (last_step, last_clock) = self._progress, self._last_row
        seconds = self._clock.seconds(since=last_clock)
        self._last_row = (progress.step, self._clock.seconds())
        self._read_gauges()
        row = {"charts/SPS": (progress.step - last_step) / sum(seconds.values())}
        row |= {**progress.gauges, **more}
        row |= {name: total / count for name, (total, count) in progress.loss_sums.items()}
        row |= {f"time/{phase}": round(share, 4) for phase, share in timing.shares(seconds).items()}
        progress.loss_sums.clear()
        progress.gauges.clear()
        self.write(row)


def _as_number(name: str, value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind in "OSUc":
        found = f"has the shape {array.shape}" if array.size != 1 else f"is {value!r}"
        raise errors.UsageError(f"only single numbers can be logged, and {name} {found}")
    return int(array.item()) if array.dtype.kind in "biu" else float(array.item())
