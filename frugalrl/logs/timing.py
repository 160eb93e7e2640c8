"""Where the training loop's wall time goes, and which flag would help."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TypeVar

from rich import box
from rich.table import Table

from frugalrl.flags import RunArgs, flag

ResultT = TypeVar("ResultT")

PHASES = ("environments", "acting", "replay", "transfer", "updates", "evaluation", "saving")

# For each phase, the flags that shorten it, best first. A script may lack some.
_REMEDIES = {
    "environments": [("num_envs", "a larger {} keeps more cores busy")],
    "acting": [("num_envs", "a larger {} makes fewer, larger calls to the network")],
    "replay": [
        ("compress_replay", "--no-compress-replay skips decompression, but needs far more memory"),
        ("train_frequency", "a larger {} samples less often"),
        ("updates_per_call", "a larger {} makes fewer, larger draws"),
    ],
    "transfer": [("train_frequency", "a larger {} sends fewer batches to the device")],
    "updates": [
        ("train_frequency", "a larger {} makes fewer updates a step; a GPU helps too"),
        ("updates_per_step", "a smaller {}; a GPU helps too"),
        ("update_epochs", "a smaller {}, or a larger --minibatch-size"),
        ("num_workers", "a larger --num-envs makes fewer, larger updates; with more cores, {}"),
    ],
    "actors": [("num_actors", "the learner waits for them, so a larger {}")],
    "evaluation": [("eval_episodes", "a smaller {}, or a larger --eval-interval")],
    "saving": [("checkpoint_seconds", "a larger {}, or a --run-dir on a faster disk")],
}


class Clock:
    """Charges each second to one phase: the innermost that is open, or else "other"."""

    def __init__(self) -> None:
        self.started = self._last_charge = time.perf_counter()
        self._seconds = dict.fromkeys([*PHASES, "other"], 0.0)
        self._phase = "other"
        self._thread = threading.local()

    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def seconds(self, since: Mapping[str, float] | None = None) -> dict[str, float]:
        """The time in each phase so far, or since an earlier reading."""
        self.switch(self._phase)
        return {name: spent - (since or {}).get(name, 0) for name, spent in self._seconds.items()}

    def timed(self, phase: str) -> AbstractContextManager[None]:
        return _Phase(getattr(self._thread, "clock", self), phase)

    def apart(self, job: Callable[[], ResultT]) -> tuple[ResultT, dict[str, float]]:
        """In another thread, run a job on a clock of its own. Returns its result and its times."""
        clock = self._thread.clock = Clock()
        return job(), clock.seconds()

    def share_out(self, seconds: Mapping[str, float]) -> None:
        """Charge the wait for such a job in the proportions of its times."""
        then, self._last_charge = self._last_charge, time.perf_counter()
        for phase, share in shares(seconds).items():
            self._seconds[phase] = self._seconds.get(phase, 0) + share * (self._last_charge - then)

    def switch(self, phase: str) -> str:
        """Charge the time from now on to this phase. Returns the one before."""
        now, before = time.perf_counter(), self._phase
        self._seconds[before] = self._seconds.get(before, 0) + now - self._last_charge
        self._last_charge, self._phase = now, phase
        return before


class _Phase:
    """Several open at each step, and a generator would take three times as long."""

    def __init__(self, clock: Clock, phase: str) -> None:
        self._clock, self._phase = clock, phase

    def __enter__(self) -> None:
        self._outer = self._clock.switch(self._phase)

    def __exit__(self, *_: object) -> None:
        self._clock.switch(self._outer)


def shares(seconds: Mapping[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {phase: spent / total for phase, spent in seconds.items()}


def table(seconds: Mapping[str, float]) -> Table:
    result = Table(box=box.SIMPLE_HEAD)
    result.add_column("Where the time went")
    result.add_column("Seconds", justify="right")
    result.add_column("Share", justify="right")
    for phase, share in shares(seconds).items():
        result.add_row(phase, f"{seconds[phase]:.1f}", f"{share:.1%}")
    return result


def advice(seconds: Mapping[str, float], args: RunArgs) -> str:
    phase = max(_REMEDIES, key=lambda name: seconds.get(name, 0))
    for name, remedy in _REMEDIES[phase]:
        if getattr(args, name, False) is not False:
            return f"To go faster, cut the time in {phase}: {remedy.format(flag(name))}."
    return f"To go faster, cut the time in {phase}."
