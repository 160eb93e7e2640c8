"""A sweep on a Ray cluster: each run trains on a node, and its checkpoints are copied back."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from frugalrl import config, files, jobs, trust
from frugalrl.checkpoint import Checkpoints
from frugalrl.errors import UsageError, warn
from frugalrl.jobs import Job
from frugalrl.ray import connect
from frugalrl.ray.connect import keep_to_own_cores, ray_module
from frugalrl.run_dir import claim, last_step
from frugalrl.signals import Stopper

DEFAULT_AT_ONCE = 256
_POLL_SECONDS = 0.2
_NEWS_SECONDS = 1
_MOST_LOSSES = 5  # in a row, with no new checkpoint


class Cluster(NamedTuple):
    address: str
    timeout: float
    cpus: float  # for each run
    gpus: float
    files: connect.Code


class _CalledOff(Exception):
    pass


def run_all(
    cluster: Cluster,
    code: connect.Code,
    all_jobs: Sequence[Job],
    at_once: int | None,
    watch: Callable[[list[Job], list[Job]], None],
) -> None:
    """Like `jobs.run_all`. Each job's arguments begin with a script that is in `code`."""
    if not all_jobs:
        return
    told, abandoned = threading.Event(), threading.Event()
    remote_jobs = [_RemoteJob(cluster, job, told, abandoned) for job in all_jobs]
    with (
        connect.connected(cluster.address, cluster.timeout, code | cluster.files),
        Stopper(None) as stopper,
        ThreadPoolExecutor(at_once or DEFAULT_AT_ONCE) as threads,
    ):
        futures = {threads.submit(remote_job.run): remote_job for remote_job in remote_jobs}
        patience = _Patience(cluster)
        try:
            while futures:
                time.sleep(_POLL_SECONDS)
                if stopper.signal:
                    told.set()
                ended = []
                for future in [future for future in futures if future.done()]:
                    future.result()
                    ended.append(futures.pop(future).job)
                running = [remote_job.job for remote_job in futures.values() if remote_job.node]
                watch(running, [job for job in ended if job.status is not None])
                patience.note(is_busy=bool(running or ended))
        except Exception:  # such as a write to a terminal that has gone; the runs still save
            told.set()
            raise
        except KeyboardInterrupt:  # a second Ctrl-C does not wait
            abandoned.set()
            raise
    if stopper.signal:
        raise SystemExit(128 + stopper.signal)


class _Patience:
    """A cluster with no room at first is an error. Later, its nodes may yet come back."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._was_busy = cluster, False
        self._ends = time.monotonic() + cluster.timeout

    def note(self, is_busy: bool) -> None:
        cluster = self._cluster
        if is_busy:
            self._was_busy, self._ends = True, time.monotonic() + cluster.timeout
        elif time.monotonic() > self._ends:
            message = (
                f"for {cluster.timeout:g} s no node has had room for a run, with --cpus-per-run "
                f"{cluster.cpus:g}, --gpus-per-run {cluster.gpus:g} and its memory plan: "
                f"{connect.describe_cluster()}."
            )
            if not self._was_busy:
                raise UsageError(f"{message} If nodes are still to come, raise --ray-timeout.")
            warn(f"{message} The sweep waits.")
            self._ends = float("inf")


class _RemoteJob:
    """One job, in a thread of its own, on as many nodes in turn as it takes."""

    def __init__(
        self, cluster: Cluster, job: Job, told: threading.Event, abandoned: threading.Event
    ) -> None:
        self.job, self._run_dir = job, job.log.parent
        self.node: str | None = None
        self._cluster, self._told, self._abandoned = cluster, told, abandoned
        self._ray, self._losses = connect.ray_module(), 0

    def run(self) -> None:
        try:
            while self.job.status is None and not self._told.is_set():
                self._try_a_node()
        except _CalledOff:
            pass
        except (OSError, UsageError) as error:
            self._fail(str(getattr(error, "cause", error)))

    def _try_a_node(self) -> None:
        cluster, job = self._cluster, self.job
        self._host = (
            self._ray.remote(Host)
            .options(num_cpus=cluster.cpus, num_gpus=cluster.gpus, memory=int(job.ram) or None)
            .remote(job.name)
        )
        try:
            self.node = self._await(self._host.where.remote(), until=self._told)
            self._run_dir.mkdir(parents=True, exist_ok=True)
            with claim(self._run_dir):
                self._send_folder()
                news = self._follow()
            if self._told.is_set() or news.status not in (-signal.SIGTERM, 128 + signal.SIGTERM):
                job.status, job.output = news.status, news.output
            else:
                self._lose("was stopped")
        except self._ray.exceptions.RayError as error:
            if isinstance(error, OSError):  # on the node, such as a full disk
                raise
            self._lose(f"was lost ({type(error).__name__})", str(error))
        finally:
            self._ray.kill(self._host)
            self.node = None

    def _send_folder(self) -> None:
        for name in listing(self._run_dir):
            with (self._run_dir / name).open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    self._await(self._host.append.remote(name, piece))

    def _follow(self) -> News:
        cluster, job, is_stopping = self._cluster, self.job, False
        arguments = [Path(job.arguments[0]).name, *job.arguments[1:]]
        env = {**job.env} if cluster.gpus else {**job.env, "JAX_PLATFORMS": "cpu"}
        env[trust.KEY_VARIABLE] = trust.key()  # so that the run is ours on every node
        self._await(self._host.start.remote(arguments, job.log.name, env, cluster.cpus))
        while True:
            if self._told.is_set() and not is_stopping:
                is_stopping = True
                self._await(self._host.stop.remote())
            news: News = self._await(self._host.news.remote(_NEWS_SECONDS))
            job.step = news.step
            if news.changes:
                self._bring_back(news.changes)
            if news.status is not None:
                return news

    def _bring_back(self, changes: Changes) -> None:
        def pieces(name: str) -> Iterator[bytes]:
            for start in range(0, size := changes.sizes[name], PIECE_BYTES):
                count = min(size - start, PIECE_BYTES)
                yield self._await(self._host.read.remote(name, start, count))

        apply_changes(self._run_dir, changes, pieces)
        if any(name.startswith(files.CHECKPOINTS) for name in changes.sizes):
            self._losses = 0
        if config.NAME in changes.sizes:  # it names the node's folders, which will not last
            described = json.loads((self._run_dir / config.NAME).read_bytes())
            described |= config.origin(Path(self.job.arguments[0]).resolve())
            described["settings"]["run_dir"] = str(self._run_dir)
            described["signatures"] = [*described.get("signatures", []), trust.of_names(described)]
            files.write_json(self._run_dir / config.NAME, described)

    def _lose(self, what: str, details: str = "") -> None:
        self._losses += 1
        message = f"its process{f' on {self.node}' * bool(self.node)} {what}"
        if self._losses >= _MOST_LOSSES:
            self._fail(f"{message}, {self._losses} times with no new checkpoint. {details}")
        else:
            warn(f"{self.job.name}: {message}. It goes on from its last checkpoint.")

    def _fail(self, message: str) -> None:
        self.job.status, self.job.output = 1, f"error: {' '.join(message.split())}\n"
        with suppress(OSError), self.job.log.open("a", encoding="utf-8") as log:
            log.write(self.job.output)

    def _await(self, call: Any, until: threading.Event | None = None) -> Any:
        while not self._ray.wait([call], timeout=_POLL_SECONDS)[0]:
            if self._abandoned.is_set() or (until and until.is_set()):
                raise _CalledOff
        return self._ray.get(call)


# A node's side: one run, as a process of its own in a temporary folder

# Waits until its input closes, which it does however this process ends.
_CLEAN_UP = 'exec 3<&0; (read -r _ <&3; kill -KILL "-$1"; rm -rf "$2") >/dev/null 2>&1 &'


class News(NamedTuple):
    step: int
    changes: Changes | None  # after a save, and at the end
    status: int | None
    output: str  # at the end


class Host:
    def __init__(self, name: str) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="frugalrl-"))
        self._run_dir = self._folder / "runs" / name
        self._run_dir.mkdir(parents=True)

    def where(self) -> str:
        return ray_module().util.get_node_ip_address()

    def append(self, name: str, piece: bytes) -> None:
        (path := self._run_dir / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(piece)

    def start(self, arguments: list[str], log: str, env: Mapping[str, str], cpus: float) -> None:
        self._snapshots = Snapshots(self._run_dir, self._folder / "held")
        arguments = [*arguments, f"--run-dir={self._run_dir}"]
        self._job = jobs.Job(self._run_dir.name, arguments, self._run_dir / log, env=env)
        keep_to_own_cores(cpus)
        self._process, self._begins = jobs.start(self._job, jobs.Place(0, None), 1)
        self._cleaner = subprocess.Popen(
            ["sh", "-c", _CLEAN_UP, "sh", str(self._process.pid), str(self._folder)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def news(self, seconds: float) -> News:
        """Waits that long, unless the run ends. The changes can be read until the next call."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
            jobs.finish(self._job, self._process, self._begins)
        is_due = self._job.status is not None or self._snapshots.has_new_checkpoint()
        changes = self._snapshots.take() if is_due else None
        return News(last_step(self._run_dir), changes, self._job.status, self._job.output)

    def read(self, name: str, start: int, count: int) -> bytes:
        with (self._snapshots.held / name).open("rb") as file:
            file.seek(start)
            return file.read(count)

    def stop(self) -> None:
        self._process.terminate()


# A copy of a run's folder that can be resumed, wherever the copying is cut off

PIECE_BYTES = 2**24


class Changes(NamedTuple):
    sizes: dict[str, int]  # of new and changed files, by their places in the folder
    removed: list[str]


def listing(run_dir: Path) -> Iterator[str]:
    for parent, subfolders, names in os.walk(run_dir):
        subfolders[:] = [name for name in subfolders if not name.startswith(files.PARTIAL)]
        for path in [Path(parent, name) for name in names if not name.startswith(files.PARTIAL)]:
            if path.name != files.LOCK and not path.is_symlink():
                yield str(path.relative_to(run_dir))


class Snapshots:
    """Holds a live run's changed files still, by hard links, until they have been read.

    A run replaces its files whole or only adds to them, so a link and a size fix a file's content.
    """

    def __init__(self, run_dir: Path, held: Path) -> None:
        self._run_dir, self.held = run_dir, held
        self._checkpoints = Checkpoints(run_dir / files.CHECKPOINTS)
        self._kept = self._checkpoints.kept()
        self._marks = {name: _mark(run_dir / name) for name in listing(run_dir)}

    def has_new_checkpoint(self) -> bool:
        return self._checkpoints.kept() != self._kept

    def take(self) -> Changes | None:
        """Since the last snapshot. None if a save came in between, and files may be missing."""
        shutil.rmtree(self.held, ignore_errors=True)
        kept, marks, sizes = self._checkpoints.kept(), {}, {}
        for name in listing(self._run_dir):
            with suppress(FileNotFoundError):  # no checkpoint needed it
                if (mark := _mark(self._run_dir / name)) != self._marks.get(name):
                    (self.held / name).parent.mkdir(parents=True, exist_ok=True)
                    (self.held / name).hardlink_to(self._run_dir / name)
                    sizes[name] = (self.held / name).stat().st_size
                marks[name] = mark
        if self._checkpoints.kept() != kept:
            return None
        removed = sorted(self._marks.keys() - marks.keys())
        self._kept, self._marks = kept, marks
        return Changes(sizes, removed)


def apply_changes(
    run_dir: Path, changes: Changes, pieces: Callable[[str], Iterable[bytes]]
) -> None:
    """A checkpoint appears after all that it needs, older ones go next, and the summary is last."""

    def fetch(name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(target) as partial, partial.open("wb") as file:
            file.writelines(pieces(name))

    root = run_dir / files.CHECKPOINTS
    root.mkdir(parents=True, exist_ok=True)
    new: dict[str, list[str]] = {}  # the files of each checkpoint that is not here yet
    for name in changes.sizes:
        if (checkpoint := _checkpoint_of(name)) and not (root / checkpoint).exists():
            new.setdefault(checkpoint, []).append(name)
        elif name != files.SUMMARY:
            fetch(name, run_dir / name)
    for checkpoint, names in sorted(new.items()):
        partial = root / f"{files.PARTIAL}arriving"
        shutil.rmtree(partial, ignore_errors=True)
        for name in names:
            fetch(name, partial.joinpath(*Path(name).parts[2:]))
        partial.rename(root / checkpoint)
        files.sync(root)
    for checkpoint in filter(None, set(map(_checkpoint_of, changes.removed))):
        shutil.rmtree(root / checkpoint, ignore_errors=True)
    for name in changes.removed:
        (run_dir / name).unlink(missing_ok=True)
    if files.SUMMARY in changes.sizes:
        fetch(files.SUMMARY, run_dir / files.SUMMARY)


def _checkpoint_of(name: str) -> str | None:
    match Path(name).parts:
        case (files.CHECKPOINTS, checkpoint, _, *_) if Checkpoints.NAME.fullmatch(checkpoint):
            return checkpoint
    return None


def _mark(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
