"""Where the training loop's wall time goes, and which flag would help."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from rich import box
from rich.table import Table

from frugalrl.args import RunArgs, flag

Given = ParamSpec("Given")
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
# The environments of one process take turns, so more of them gain nothing by themselves.
_GYMNASIUM_REMEDIES = [
    ("env_processes", "a larger {}, with --num-envs at least as large, steps them side by side"),
    ("num_actors", "a larger {} steps environments side by side"),
]


class Clock:
    """Charges each second to one phase: the innermost that is open, or else "other"."""

    def __init__(self) -> None:
        self.started = self._last_charge = time.perf_counter()
        self._seconds = dict.fromkeys([*PHASES, "other"], 0.0)
        self._phase = "other"

    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def seconds(self, since: Mapping[str, float] | None = None) -> dict[str, float]:
        """The time in each phase so far, or since an earlier reading."""
        self.switch(self._phase)
        return {name: spent - (since or {}).get(name, 0) for name, spent in self._seconds.items()}

    def share_out(self, seconds: Mapping[str, float]) -> None:
        """Charge the wait for another thread's job in the proportions of that job's times."""
        then, self._last_charge = self._last_charge, time.perf_counter()
        for phase, share in shares(seconds).items():
            self._seconds[phase] = self._seconds.get(phase, 0) + share * (self._last_charge - then)

    def switch(self, phase: str) -> str:
        """Charge the time from now on to this phase. Returns the one before."""
        now, before = time.perf_counter(), self._phase
        self._seconds[before] = self._seconds.get(before, 0) + now - self._last_charge
        self._last_charge, self._phase = now, phase
        return before


_clock: ContextVar[Clock | None] = ContextVar("clock", default=None)  # each thread has its own


@contextmanager
def on_clock(clock: Clock | None) -> Iterator[None]:
    """In this block and this thread, `timed` charges this clock, or none."""
    before = _clock.set(clock)
    try:
        yield
    finally:
        _clock.reset(before)


class timed:
    """Charge the time in this block, or in this decorated function, to a row of the time table."""

    # A class, because several open at each step and a generator would take three times as long.
    def __init__(self, phase: str) -> None:
        self._phase = phase

    def __enter__(self) -> None:
        self._clock = _clock.get()
        self._outer = self._clock.switch(self._phase) if self._clock else ""

    def __exit__(self, *_: object) -> None:
        if self._clock:
            self._clock.switch(self._outer)

    def __call__(self, function: Callable[Given, ResultT]) -> Callable[Given, ResultT]:
        @functools.wraps(function)
        def timed_function(*arguments: Given.args, **keywords: Given.kwargs) -> ResultT:
            with timed(self._phase):
                return function(*arguments, **keywords)

        return timed_function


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


def advice(seconds: Mapping[str, float], args: RunArgs, backend: str | None) -> str:
    phase = max(seconds.keys() - {"warm-up"}, key=seconds.__getitem__)
    if seconds[phase] < 0.01 * seconds.get("warm-up", 0):
        return "Nearly all of the time was the warm-up."
    if phase == "other":
        return 'The loop itself took longest. frugalrl.timed("name") measures a part.'
    is_serial = phase == "environments" and backend == "gymnasium"
    for name, remedy in _GYMNASIUM_REMEDIES if is_serial else _REMEDIES.get(phase, []):
        if getattr(args, name, False) is not False:
            return f"To go faster, cut the time in {phase}: {remedy.format(flag(name))}."
    return f"To go faster, cut the time in {phase}."
