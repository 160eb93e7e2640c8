"""Jobs that repeat side by side, each in its own thread, and that can all be brought to rest."""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from frugalrl.logs import timing

ResultT = TypeVar("ResultT")


class Crew:
    def __init__(self, clock: timing.Clock) -> None:
        self._clock = clock
        self._threads: list[ThreadPoolExecutor] = []

    def rounds(
        self, jobs: Sequence[Callable[[], ResultT]], may_start: Callable[[int], bool]
    ) -> Iterator[ResultT]:
        """Results as they come. A job goes again after its result, if `may_start(jobs running)`.

        The first always starts. At the end none is running, and every result has been given out.
        """
        finished: queue.SimpleQueue[tuple[int, Future[Any]]] = queue.SimpleQueue()
        self._threads += [ThreadPoolExecutor(1, "worker") for _ in jobs[len(self._threads) :]]
        running = 0

        def start(index: int) -> None:
            nonlocal running
            running += 1
            future = self._threads[index].submit(_on_own_clock, jobs[index])
            future.add_done_callback(lambda done: finished.put((index, done)))

        for index in range(len(jobs)):
            if index == 0 or may_start(running):
                start(index)
        while running:
            index, future = finished.get()
            running -= 1
            result, seconds = future.result()
            self._clock.share_out(seconds)
            yield result
            if may_start(running):
                start(index)

    def close(self) -> None:
        """Waits for the jobs: to exit, or to close its pool, while envpool steps would abort."""
        for thread in self._threads:
            thread.shutdown()


def _on_own_clock(job: Callable[[], ResultT]) -> tuple[ResultT, dict[str, float]]:
    with timing.on_clock(clock := timing.Clock()):
        return job(), clock.seconds()
