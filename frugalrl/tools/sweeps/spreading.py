"""Runs a sweep's jobs on a Ray cluster, and brings each checkpoint back to the sweep's folder."""

import json
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from frugalrl.cluster import connecting, hosting, mirroring, shipping
from frugalrl.compute.jobs import Job
from frugalrl.compute.stopping import Stopper
from frugalrl.errors import UsageError, warn
from frugalrl.storage import config, files, folder, trust

DEFAULT_AT_ONCE = 256
_POLL_SECONDS = 0.2
_NEWS_SECONDS = 1
_MOST_LOSSES = 5  # in a row, with no new checkpoint


class Cluster(NamedTuple):
    address: str
    timeout: float
    cpus: float  # for each run
    gpus: float
    files: shipping.Code


class _CalledOff(Exception):
    pass


def run_all(
    cluster: Cluster,
    code: shipping.Code,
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
        connecting.connected(cluster.address, cluster.timeout, code | cluster.files),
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
                f"{connecting.describe_cluster()}."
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
        self._ray, self._losses = connecting.ray_module(), 0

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
            self._ray.remote(hosting.Host)
            .options(num_cpus=cluster.cpus, num_gpus=cluster.gpus, memory=int(job.ram) or None)
            .remote(job.name)
        )
        try:
            self.node = self._await(self._host.where.remote(), until=self._told)
            self._run_dir.mkdir(parents=True, exist_ok=True)
            with folder.claim(self._run_dir):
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
        for name in mirroring.listing(self._run_dir):
            with (self._run_dir / name).open("rb") as file:
                while piece := file.read(mirroring.PIECE_BYTES):
                    self._await(self._host.append.remote(name, piece))

    def _follow(self) -> hosting.News:
        cluster, job, is_stopping = self._cluster, self.job, False
        arguments = [Path(job.arguments[0]).name, *job.arguments[1:]]
        env = {**job.env} if cluster.gpus else {**job.env, "JAX_PLATFORMS": "cpu"}
        env[trust.KEY_VARIABLE] = trust.key()  # so that the run is ours on every node
        self._await(self._host.start.remote(arguments, job.log.name, env, cluster.cpus))
        while True:
            if self._told.is_set() and not is_stopping:
                is_stopping = True
                self._await(self._host.stop.remote())
            news: hosting.News = self._await(self._host.news.remote(_NEWS_SECONDS))
            job.step = news.step
            if news.changes:
                self._bring_back(news.changes)
            if news.status is not None:
                return news

    def _bring_back(self, changes: mirroring.Changes) -> None:
        def pieces(name: str) -> Iterator[bytes]:
            for start in range(0, size := changes.sizes[name], mirroring.PIECE_BYTES):
                count = min(size - start, mirroring.PIECE_BYTES)
                yield self._await(self._host.read.remote(name, start, count))

        mirroring.apply(self._run_dir, changes, pieces)
        if any(name.startswith(folder.CHECKPOINTS) for name in changes.sizes):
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
