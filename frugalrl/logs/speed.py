"""Where a run's warm-up ends, its speed from there on, and the trace of --profile."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax

from frugalrl.logs import timing
from frugalrl.storage.progress import Progress

PROFILED_UPDATES = 50


class Speedometer:
    def __init__(self, progress: Progress, clock: timing.Clock, profile: Path | None) -> None:
        self._progress, self._clock, self._profile = progress, clock, profile
        self._first_updates = progress.updates
        self._warm_up: tuple[int, dict[str, float]] | None = None  # step and clock at its end
        self._profiler = ExitStack()
        self._profile_until = math.inf

    @property
    def is_warm(self) -> bool:
        return self._warm_up is not None

    def end_round(self, results: Any) -> None:
        """`results` are any arrays that the round's updates are computing."""
        updates = self._progress.updates
        if updates > self._first_updates and not self.is_warm:
            _wait_for(results)  # the first update has then been compiled and run
            if self._profile:
                self._profiler.enter_context(jax.profiler.trace(self._profile))
                self._profile_until = updates + PROFILED_UPDATES
            self._warm_up = (self._progress.step, self._clock.seconds())
        if updates >= self._profile_until:
            _wait_for(results)
            self.close()

    def close(self) -> None:
        self._profiler.close()
        self._profile_until = math.inf

    def totals(self) -> tuple[dict[str, float], int]:
        """The time table and the steps of learning, over this process and those before it."""
        first_step, warm_up = self._warm_up or (self._progress.step, self._clock.seconds())
        seconds = self._clock.seconds(since=warm_up) | {"warm-up": sum(warm_up.values())}
        for phase, earlier in self._progress.seconds.items():
            seconds[phase] = seconds.get(phase, 0) + earlier
        return seconds, self._progress.learning_steps + self._progress.step - first_step

    def steps_per_second(self) -> float:
        seconds, steps = self.totals()
        idle = seconds["evaluation"] + seconds["saving"] + seconds["warm-up"]
        return steps / max(sum(seconds.values()) - idle, 1e-9)


def after_the_update(set_priorities: Callable[..., None]) -> Callable[..., None]:
    """Priorities are an update's result, so the wait for them is not the replay's time."""

    def wait_and_set(*given: Any, **named: Any) -> None:
        _wait_for((given, named))
        with timing.timed("replay"):
            set_priorities(*given, **named)

    return wait_and_set


@timing.timed("updates")
def _wait_for(results: Any) -> None:
    jax.block_until_ready(results)
