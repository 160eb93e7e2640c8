"""Compresses a replay's full blocks on another thread. Until then they are read as they are."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

_GRACE = 12  # the calls of `take` that a job has, so that timing never decides what is stored


class _Job(NamedTuple):
    due: int
    blocks: dict[int, bytearray]
    contents: Future[list[bytes]]


class Compressor:
    """It keeps no reference to the frames, which can so be freed."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "compress")  # its own, or slow reads would hold it up
        self._jobs: deque[_Job] = deque()
        self._calls = 0

    def take(self, frames: Any, full: list[int]) -> None:
        """Start on these blocks, and put in place the earlier ones whose time is up."""
        self._calls += 1
        if full:
            blocks = {block: frames.blocks[block] for block in full}
            contents = self._thread.submit(list, map(frames.encode, blocks.values()))
            self._jobs.append(_Job(self._calls + _GRACE, blocks, contents))
        while self._jobs and self._jobs[0].due <= self._calls:
            self._seal_oldest(frames)

    def finish(self, frames: Any) -> None:
        while self._jobs:
            self._seal_oldest(frames)

    def _seal_oldest(self, frames: Any) -> None:
        job = self._jobs.popleft()
        for (block, plain), content in zip(job.blocks.items(), job.contents.result(), strict=True):
            if block < len(frames.blocks) and frames.blocks[block] is plain:  # else freed or saved
                frames.seal(block, content)
