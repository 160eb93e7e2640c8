"""Starts Ray or joins a cluster, and sends the nodes the code that they lack."""

from __future__ import annotations

import fcntl
import importlib
import importlib.util
import logging
import math
import os
import shutil
import signal
import socket
import sys
import sysconfig
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any
from urllib.parse import urlsplit

from frugalrl import system
from frugalrl.errors import UsageError

_DEFAULT_PORT = 6379
_LOCAL_STORE_BYTES = 1e9  # only weights and chunks pass through it; Ray would claim 30% of the RAM
_LOCAL = "local"

_core_locks: list[IO[bytes]] = []


def ray_module() -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Ray would answer a SIGTERM, which only asks for a save, with the stack trace of a crash.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    # Under `uv run` it would build the project's environment again for each actor.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise UsageError(
            "--num-actors and --ray-address need Ray. In FrugalRL's folder: "
            f'pip install -e ".[ray]" ({error})'
        ) from error


def check_local_cpus(address: str | None, actors: int, cpus: float) -> None:
    if address is None and actors * cpus > (cores := system.core_count()):
        raise UsageError(
            f"--num-actors {actors} needs {actors * cpus:g} CPUs, and this machine has {cores}. "
            "Use fewer actors, a smaller --actor-cpus, or a cluster's --ray-address."
        )


def describe_cluster() -> str:
    ray = ray_module()
    total, free = ray.cluster_resources(), ray.available_resources()
    amounts = [
        f"{total.get(name, 0) / unit:.3g} {words} ({free.get(name, 0) / unit:.3g} free)"
        for name, unit, words in [("CPU", 1, "CPUs"), ("GPU", 1, "GPUs"), ("memory", 1e9, "GB")]
    ]
    nodes = sum(node["Alive"] for node in ray.nodes())
    return f"the cluster has {', '.join(amounts)} on {nodes} node{'s' * (nodes != 1)}"


@contextmanager
def connected(address: str | None, seconds: float, code: Code) -> Iterator[None]:
    """With no address, Ray starts here. Every node gets `code` as its working folder."""
    ray = ray_module()
    if ray.is_initialized():
        raise UsageError("Ray is already connected in this process. Give --ray-address instead.")
    target = _LOCAL if address is None else reachable(address, seconds)
    with bundle(code) as folder:
        options = {"runtime_env": {"working_dir": str(folder)}, "logging_level": logging.ERROR}
        if address is None:
            _start_here(ray, options)
        else:
            _join(lambda: ray.init(target, **options), address, seconds)
    try:
        yield
    finally:
        ray.shutdown()


def keep_to_own_cores(cpus: float) -> None:
    """Ray only counts CPUs, and XLA and envpool would spin threads on all of a node's cores."""
    if sys.platform != "linux" or cpus < 1:
        return
    ray, cores = ray_module(), sorted(os.sched_getaffinity(0))
    [node] = [n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id()]
    if node["Resources"].get("CPU", 0) < len(cores):  # other containers may use any of them
        return
    locks: dict[int, IO[bytes]] = {}
    for core in cores:
        with suppress(OSError):  # another process has it
            path = Path(tempfile.gettempdir(), f"frugalrl-{os.getuid()}-core-{core}")
            lock = path.open("ab")
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locks[core] = lock
        if len(locks) == math.ceil(cpus):
            _core_locks.extend(locks.values())
            os.sched_setaffinity(0, locks)
            return


def _start_here(ray: Any, options: dict[str, Any]) -> None:
    ours = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings():  # JAX warns of a fork, but each is followed by an exec
        warnings.filterwarnings("ignore", "os.fork", RuntimeWarning)
        ray.init(
            _LOCAL,
            num_cpus=system.core_count(),
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=_LOCAL_STORE_BYTES,
            **options,
        )
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, ours)  # Ray's would exit without a save


def reachable(address: str, seconds: float) -> str:
    """The address as Ray wants it, once something listens there."""
    if (address := address.strip()) == "auto":
        return address
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port or _DEFAULT_PORT
    except ValueError:
        host = None
    if "://" in address or not host:
        raise UsageError(
            f"--ray-address {address}: write the HOST:PORT that `ray start --head` printed, or "
            "auto, and run this command on a node of that cluster"
        )
    try:
        socket.create_connection((host, port), min(seconds, threading.TIMEOUT_MAX)).close()
    except OSError as error:
        raise UsageError(f"--ray-address {address} does not answer: {error}") from error
    return address if parts.port else f"{address}:{port}"


def _join(connect: Callable[[], object], address: str, seconds: float) -> None:
    """In a thread that can be left behind, as Ray retries for many minutes."""
    outcome: Future[object] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(connect())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    deadline = time.monotonic() + seconds
    while not outcome.done() and time.monotonic() < deadline:
        time.sleep(0.05)
    if not outcome.done():
        raise UsageError(
            f"--ray-address {address}: no Ray cluster let this machine in within {seconds:g} s "
            "(--ray-timeout). Is that the port of `ray start --head`, and has this machine "
            "joined with `ray start`?"
        )
    if error := outcome.exception():
        cause = error.__cause__ or error
        raise UsageError(f"--ray-address {address}: {type(cause).__name__}: {cause}") from error


# The code that nodes lack: FrugalRL, the script, and every module that pip did not install

Code = dict[str, str]  # for each place in a node's working folder, the file or folder here

MAX_CODE_BYTES = 100e6


def own_code(script: Path) -> Code:
    """Of the modules loaded so far, each with the whole of its package."""
    folders = [Path(entry).resolve() for entry in sys.path]
    installed = {folder for folder in folders if any(folder.glob("*.dist-info"))}
    installed.add(Path(sysconfig.get_path("stdlib")).resolve())
    code = {script.name: str(script)}
    for name in [name for name in sys.modules if name.isidentifier() and name != "__main__"]:
        spec = getattr(sys.modules[name], "__spec__", None)
        if spec is None or spec.name != name:
            continue
        places = spec.submodule_search_locations or [spec.origin] * spec.has_location
        for path in [Path(place).resolve() for place in places if os.path.exists(place)][:1]:
            if name in ("frugalrl", "replay") or installed.isdisjoint(path.parents):
                code.setdefault(name + path.name[len(path.name.partition(".")[0]) :], str(path))
    return code


def named_files(typed: Sequence[str]) -> Code:
    """Each keeps its place below the working folder."""
    code = {}
    for text in typed:
        path = Path(os.path.abspath(os.path.expanduser(text)))
        if not path.exists():
            raise UsageError(f"--ray-files: there is no {text}")
        if not path.is_relative_to(Path.cwd()):
            raise UsageError(f"--ray-files: {text} is not in the working folder")
        code[str(path.relative_to(Path.cwd()))] = str(path)
    return code


@contextmanager
def bundle(code: Code) -> Iterator[Path]:
    copies, size = {}, 0
    for place, source in code.items():
        for file in _files_in(Path(source)):
            copies[place / file.relative_to(source)] = file
            if (size := size + file.stat().st_size) > MAX_CODE_BYTES:
                raise UsageError(
                    f"the code and --ray-files for the nodes pass {MAX_CODE_BYTES / 1e6:.0f} MB at "
                    f"{file}. Move large files out of your packages, or install those on each node."
                )
    with TemporaryDirectory(prefix="frugalrl-") as folder:
        for target, file in copies.items():
            (folder / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / target)
        yield Path(folder)


def load_script(name: str) -> object:
    """On a node, the script as a module, so that it does not start to train."""
    spec = importlib.util.spec_from_file_location("frugalrl_script", Path(name).resolve())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _files_in(source: Path) -> Iterator[Path]:
    if source.is_file():
        yield source
    for folder, subfolders, names in os.walk(source):
        subfolders[:] = [s for s in subfolders if s != "__pycache__" and not s.startswith(".")]
        paths = [Path(folder, name) for name in names if not name.startswith(".")]
        yield from filter(Path.is_file, paths)
