"""The base class of replay.py's `Replay`: all that serves a run, and not a reader of that file."""

import functools
import inspect
import math
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from frugalrl.storage import (
    replay_chunks,
    replay_forecast,
    replay_lz4,
    replay_saving,
    replay_spilling,
)
from frugalrl.storage.replay_compressing import Compressor
from frugalrl.storage.replay_layout import INFOS, in_one_array

_MAX_QUEUED = 8  # batches that are drawn ahead
_THREADS = min(4, os.cpu_count() or 1)  # that decompress
_STEP_FIELDS = {"obs", "actions", "rewards", "next_obs", "terminated", "truncated", "episodes"}


class Plumbing:
    # What this class needs of `Replay`.
    __len__: Callable[..., int]
    add: Callable[..., None]
    _check_columns: Callable[..., None]
    _draw_batch: Callable[..., Any]
    _draw_sequences: Callable[..., Any]
    _columns: dict[str, np.ndarray]
    _frames: dict[tuple[str, ...], Any]
    _nested_frames: Any
    _added: int
    capacity: int
    hindsight: Any
    _batch_type: Any
    _sequences_type: Any

    def __init__(self, make: Callable[..., Any], variables: dict[str, Any]) -> None:
        """Call this last in the constructor of the class `make`, with its local variables."""
        self._make = make
        self._arguments = {name: variables[name] for name in inspect.signature(make).parameters}
        self.batch_size: int = variables["batch_size"]
        self.n_step: int = variables["n_step"]
        self.gamma: float = variables["gamma"]
        self.updates_per_call: int = variables["updates_per_call"]
        self.sequences: bool = variables["sequences"]
        if min(self.batch_size, self.n_step, self.updates_per_call) < 1:
            raise ValueError("batch_size, n_step and updates_per_call must be at least 1")
        self.timer: Callable[[], AbstractContextManager[Any]] = nullcontext

        self._has_pictures = any(frames.is_picture for frames in self._frames.values())
        self.batches_in_flight = 1 + (_MAX_QUEUED if self._has_pictures else 1)  # at most
        self.drawing_bytes = 32 * self.batch_size * self.updates_per_call * self.n_step  # about
        self._updates_due = 0.0
        self._queue: deque[Future[Any]] = deque()
        self._threads = ThreadPoolExecutor(_THREADS, "replay")  # they start as they are needed
        self._unfinished: set[Future[Any]] = set()  # files must outlive these reads
        self._folder: Any = None
        self._folder_link: Path | None = None  # saves name this, so that its target can move
        for frames in self._frames.values():
            if not in_one_array(frames):
                frames.faster_reader = replay_lz4.Reader(frames)
                # Large frames are not worth holding twice, as their steps are slow anyway.
                if frames.compress and frames.block_length > 1:
                    frames.compressor = Compressor()
        self._for_the_device: Callable[[], AbstractContextManager[Any]] = nullcontext

    # The training loop

    def add_steps(self, steps: Any) -> None:
        """Add a named tuple of `add`'s arrays and the columns, or whatever has an `add_to`."""
        with self.timer():
            if hasattr(steps, "add_to"):
                steps.add_to(self)
            else:
                fields = steps._asdict()
                self._check_columns(fields.keys() - _STEP_FIELDS)
                fields.pop("episodes", None)
                self.add(**fields)
                if INFOS in self._columns and (infos := getattr(steps, "infos", None)):
                    slots = np.arange(self._added - len(infos), self._added) % self.capacity
                    self._columns[INFOS][slots] = list(map(self.hindsight.pack_info, infos))

    def batches(self, updates: float, *, beta: float = 1.0) -> Iterator[Any]:
        """Add `updates` to those due, and yield a batch for each `updates_per_call` of them."""
        if not 0 <= updates < math.inf:
            raise ValueError(f"updates must be finite and not negative, not {updates}")
        self._updates_due += float(updates)
        return self._due_batches(beta)

    def draw_ahead(self, count: int, beta: float = 1.0) -> None:
        """Top the queue of `batches` up to `count`. Only pictures are worth a thread."""
        while self._has_pictures and len(self._queue) < min(count, _MAX_QUEUED):
            self._queue.append(self._in_background(self._draw_for_updates(beta)))

    def _due_batches(self, beta: float) -> Iterator[Any]:
        count = int((self._updates_due + 1e-9) / self.updates_per_call)  # 1e-9 is for rounding
        if count == 0 or len(self) == 0:
            return
        for remaining in range(count, 0, -1):
            with self.timer():
                self.draw_ahead(remaining, beta)
                read = self._queue.popleft().result if self._queue else self._draw_for_updates(beta)
                batch = read()
            self._updates_due = max(self._updates_due - self.updates_per_call, 0.0)
            yield batch
        with self.timer():
            self.draw_ahead(count, beta)  # these decompress while the environments step

    def _draw_for_updates(self, beta: float) -> Callable[[], Any]:
        size, updates = self.batch_size, self.updates_per_call
        with self._for_the_device():
            if self.sequences:
                return self._draw_sequences(size, self.n_step, beta, updates)
            return self._draw_batch(size, self.n_step, self.gamma, beta, updates)

    def _in_background(self, job: Callable[[], Any]) -> Future[Any]:
        future = self._threads.submit(job)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    # Planning

    def alike(self, capacity: int) -> Self:
        """An empty replay with the same settings and another capacity."""
        return self._make(**self._arguments | {"capacity": capacity})

    def forecast(self, transitions: int) -> tuple[int, int]:
        """Bytes of memory and of disk for this many transitions like those held, with a folder."""
        return replay_forecast.forecast(self, transitions)

    def example_batch(self) -> Any:
        """The shapes and types of what `batches` yields."""
        rows = self.updates_per_call * self.batch_size
        return self.blank_sequences(rows, self.n_step) if self.sequences else self.blank_batch(rows)

    def blank_batch(self, batch_size: int) -> Any:
        """The shapes and types of a sample. It takes no memory, however large it is."""
        fields = self._blank_columns(batch_size)
        del fields["terminated"]
        obs = _blank_obs(self._nested_frames, batch_size)
        numbers = _blank(np.float32, batch_size)
        fields |= {"weights": numbers, "indices": _blank(np.int64, batch_size)}
        return self._batch_type(obs=obs, next_obs=obs, discounts=numbers, **fields)

    def blank_sequences(self, batch_size: int, length: int) -> Any:
        """As `blank_batch`, for `sample_sequences`."""
        fields = self._blank_columns(batch_size, length)
        fields["mask"] = _blank(bool, batch_size, length)
        fields["terminated"] = _blank(bool, batch_size)
        fields["weights"] = _blank(np.float32, batch_size)
        fields["indices"] = _blank(np.int64, batch_size)
        obs = _blank_obs(self._nested_frames, batch_size, length + 1)
        return self._sequences_type(obs=obs, **fields)

    blank_pieces = blank_sequences

    def _blank_columns(self, *rows: int) -> dict[str, np.ndarray]:
        columns = {name: column for name, column in self._columns.items() if name != INFOS}
        return {name: _blank(c.dtype, *rows, *c.shape[1:]) for name, c in columns.items()}

    # Files and other machines

    def keep_in(self, folder: str | os.PathLike[str]) -> None:
        """Let frames move to files in this folder, so that the replay can outgrow the memory."""
        replay_spilling.keep_in(self, folder)

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write what is new to the folder, then `path`. Returns the files that `load` will need."""
        return replay_saving.save(self, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Become a saved replay, or that of a run's folder, with all episodes cut off."""
        replay_saving.load(self, path)

    def continue_episodes(self) -> None:
        """Right after `load`: streams with numbers or text as names go on where they were."""
        replay_saving.continue_episodes(self)

    def packer(self) -> Callable[[Iterable[Any], int], Any]:
        """`pack(steps, count)`, which can be pickled, and makes a chunk of `count` rows."""
        # `hindsight` itself holds this process's environment.
        packing = SimpleNamespace(pack_info=getattr(self.hindsight, "pack_info", None))
        arguments = self._arguments | {"hindsight": packing if INFOS in self._columns else None}
        return functools.partial(replay_chunks.pack, self._make, arguments)

    def add_chunk(self, chunk: Any, source: Hashable) -> None:
        """Add a chunk without opening its frames. Episodes go on from the source's last chunk."""
        replay_chunks.add_chunk(self, chunk, source)


def _blank_obs(frames: Any, *rows: int) -> Any:
    if isinstance(frames, dict):
        return {key: _blank_obs(branch, *rows) for key, branch in frames.items()}
    return _blank(frames.dtype, *rows, *frames.shape)


def _blank(dtype: DTypeLike, *shape: int) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)
