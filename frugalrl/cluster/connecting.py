"""Starts Ray or joins a cluster, within a time limit and with a message that names the cause."""

import importlib
import logging
import os
import signal
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from frugalrl.cluster import shipping
from frugalrl.compute import machine
from frugalrl.errors import UsageError

_DEFAULT_PORT = 6379
_LOCAL_STORE_BYTES = 1e9  # only weights and chunks pass through it; Ray would claim 30% of the RAM
_LOCAL = "local"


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
    if address is None and actors * cpus > (cores := machine.core_count()):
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
def connected(address: str | None, seconds: float, code: shipping.Code) -> Iterator[None]:
    """With no address, Ray starts here. Every node gets `code` as its working folder."""
    ray = ray_module()
    if ray.is_initialized():
        raise UsageError("Ray is already connected in this process. Give --ray-address instead.")
    target = _LOCAL if address is None else reachable(address, seconds)
    with shipping.bundle(code) as folder:
        options = {"runtime_env": {"working_dir": str(folder)}, "logging_level": logging.ERROR}
        if address is None:
            _start_here(ray, options)
        else:
            _join(lambda: ray.init(target, **options), address, seconds)
    try:
        yield
    finally:
        ray.shutdown()


def _start_here(ray: Any, options: dict[str, Any]) -> None:
    ours = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings():  # JAX warns of a fork, but each is followed by an exec
        warnings.filterwarnings("ignore", "os.fork", RuntimeWarning)
        ray.init(
            _LOCAL,
            num_cpus=machine.core_count(),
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
