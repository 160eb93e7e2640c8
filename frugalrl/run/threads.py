"""Jobs that repeat side by side, each in its own thread, and that can all be brought to rest."""

import queue
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from frugalrl.envs import Envs
from frugalrl.logs import timing
from frugalrl.run.actors import CountSteps


class Threads:
    def __init__(self, count: int, clock: timing.Clock) -> None:
        self.count, self._clock = count, clock
        self._threads = [ThreadPoolExecutor(1, "worker") for _ in range(count)]
        self._idle = deque(range(count))  # the longest idle first
        self._finished: queue.SimpleQueue[tuple[int, Future[Any]]] = queue.SimpleQueue()

    @property
    def running(self) -> int:
        return len(self._threads) - len(self._idle)

    def start(self, job: Callable[[int], Any], may_start: Callable[[int], bool]) -> None:
        """Start `job(index)` in each idle thread, as long as `may_start(jobs running)`."""
        while self._idle and may_start(self.running):
            index = self._idle.popleft()
            future = self._threads[index].submit(_on_own_clock, job, index)
            future.add_done_callback(partial(self._note_finished, index))

    def next_result(self) -> Any:
        index, future = self._finished.get()
        self._idle.append(index)
        result, seconds = future.result()
        self._clock.share_out(seconds)
        return result

    def close(self) -> None:
        """Waits for the jobs: to exit, or to close its pool, while envpool steps would abort."""
        for thread in self._threads:
            thread.shutdown()

    def _note_finished(self, index: int, future: Future[Any]) -> None:
        self._finished.put((index, future))


class WorkerThreads:
    """What `run.workers` returns. Iterating over it gives the script's workers."""

    def __init__(
        self,
        workers: Sequence[Any],
        all_envs: Sequence[Envs],
        work: Callable[[Envs, Any, Any], Any],
        threads: Threads,
        has_time_for: Callable[[int], bool],
        count: CountSteps,
    ) -> None:
        self._workers, self._all_envs, self._work = workers, all_envs, work
        self._threads, self._has_time_for, self._count = threads, has_time_for, count
        self._tallies = [envs.start_tally() for envs in all_envs]
        self._steps_of_a_job = 0  # until one has shown it, and has compiled, the others wait

    def __iter__(self) -> Any:
        return iter(self._workers)

    def collect(self, state: Any) -> Any:
        """Send each idle worker off with this state, and return the next result of any worker."""
        self._threads.start(partial(self._job, state), self._may_start)
        result, steps, episodes = self._threads.next_result()
        self._steps_of_a_job = steps
        self._count(steps, episodes, 0)
        return result

    def _may_start(self, running: int) -> bool:
        steps = running * self._steps_of_a_job
        return running == 0 or (steps > 0 and self._has_time_for(steps))

    def _job(self, state: Any, index: int) -> tuple[Any, ...]:
        with timing.timed("acting"):
            result = self._work(self._all_envs[index], state, self._workers[index])
        return result, *self._tallies[index].take()


def _on_own_clock(job: Callable[[int], Any], index: int) -> tuple[Any, dict[str, float]]:
    with timing.on_clock(clock := timing.Clock()):
        return job(index), clock.seconds()
