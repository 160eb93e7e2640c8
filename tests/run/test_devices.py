"""What can be checked of devices and cores without a GPU."""

import os
import platform
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import ROOT, parse

import frugalrl
from frugalrl import UsageError, devices, system
from frugalrl.args import learning_settings


@pytest.mark.parametrize(
    ("typed", "device"),
    [("", "auto"), ("--cuda", "gpu"), ("--no-cuda", "cpu"), ("--cuda False", "cpu")],
)
def test_cleanrls_flags_name_the_device_and_it_is_no_part_of_a_run(typed, device):
    assert parse(typed).device == device
    assert learning_settings(parse(typed)) == learning_settings(parse())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
def test_a_gpu_that_does_not_work_is_explained(monkeypatch, capsys, request):
    monkeypatch.setattr(devices, "DEVICE_FILES", Path())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    request.addfinalizer(partial(jax.config.update, "jax_platforms", jax.config.jax_platforms))
    jax.config.update("jax_platforms", None)
    devices.choose("auto")
    assert not capsys.readouterr().err
    with pytest.raises(UsageError, match="shows no NVIDIA card"):
        devices.choose("gpu")

    Path("nvidia0").touch()
    devices.choose("auto")
    assert "on the CPU, though there is an NVIDIA card: JAX" in capsys.readouterr().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    devices.choose("auto")
    assert not capsys.readouterr().err
    with pytest.raises(UsageError, match="CUDA_VISIBLE_DEVICES= hides"):
        devices.choose("gpu")


@pytest.mark.parametrize(
    ("device_file", "driver", "is_found"),
    [("dxg", "libc.so.6", True), ("dxg", "absent.so", False), ("null", "libc.so.6", False)],
)
def test_under_wsl2_a_card_is_nvidias_if_its_driver_loads(
    device_file, driver, is_found, monkeypatch
):
    monkeypatch.setattr(devices, "DEVICE_FILES", Path())
    monkeypatch.setattr(devices, "CUDA_DRIVER", driver)
    Path(device_file).touch()
    assert devices.has_card() == is_found


@pytest.mark.parametrize("module", ["frugalrl", "report"])
def test_windows_is_told_to_use_wsl(module):
    program = f"import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import {module}"
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True
    )
    assert re.match("ImportError: .* WSL2", result.stderr.splitlines()[-1])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.skipif(system.free_memory()[0] < 4e9, reason="needs 4 GB")
@pytest.mark.parametrize("users_own", [{}, {"MALLOC_ARENA_MAX": "8"}])
def test_freed_memory_is_kept_unless_the_user_has_set_malloc(users_own):
    program = (
        "import psutil; from frugalrl import system; system.keep_freed_memory()\n"
        "held = lambda: psutil.Process().memory_info().rss\n"
        "before = held(); len(bytearray(10**8)); print(held() - before)"
    )
    env = {"PYTHONPATH": str(ROOT)} | users_own
    kept = int(subprocess.check_output([sys.executable, "-c", program], env=env))
    assert (kept > 9e7) == (not users_own)


def test_envpool_gets_a_thread_for_each_core_that_it_may_use():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with frugalrl.make_envs("LunarLander-v3", 8, 0) as envs:
            assert envs._config["num_threads"] == 1
    finally:
        os.sched_setaffinity(0, cores)


needs_two_cores = pytest.mark.skipif(system.core_count() < 2, reason="there is no other core")


@needs_two_cores
@pytest.mark.parametrize(("env_id", "count"), [("CartPole-v1", 16), ("LunarLander-v3", 1)])
def test_a_lone_thread_of_envpool_follows_its_caller_who_stays_free(env_id, count):
    cores, rng = os.sched_getaffinity(0), np.random.default_rng(0)
    with frugalrl.make_envs(env_id, count, 0) as envs:
        for _ in range(2):
            for _ in range(150):  # past the ends of episodes
                envs.step(envs.random_actions(rng))
            assert os.sched_getaffinity(0) == cores
            try:
                for core in sorted(cores)[:2]:
                    os.sched_setaffinity(0, [core])
                    envs.step(envs.random_actions(rng))
                    masks = list(map(os.sched_getaffinity, envs._core._threads))
                    assert masks == [{core}, {core}]  # one steps, and one allocates the results
            finally:
                os.sched_setaffinity(0, cores)
            envs.restart(None, 7)  # in a new pool, with new threads


@needs_two_cores
def test_a_shared_core_takes_no_thread_that_another_has_started_meanwhile():
    cores, shared, is_over = os.sched_getaffinity(0), system.SharedCore(), threading.Event()
    own, foreign = (threading.Thread(target=is_over.wait) for _ in range(2))
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()
        try:
            shared.adopt(lambda: (own.start(), other.submit(foreign.start).result()))
            assert shared._threads == {own.native_id}
            assert os.sched_getaffinity(foreign.native_id) == cores
        finally:
            is_over.set()


def test_free_memory_is_what_the_card_has_left_beside_other_processes(monkeypatch):
    stats = {"bytes_limit": 60 * 2**30, "bytes_in_use": 2**30, "pool_bytes": 2 * 2**30}
    card = SimpleNamespace(platform="gpu", local_hardware_id=1, memory_stats=lambda: stats)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "no such card,nor this")
    assert devices.free_device_memory(card) == 59 * 2**30

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    cards = {3: SimpleNamespace(free=4 * 2**30)}
    monkeypatch.setattr("pynvml.nvmlInit", lambda: None)
    monkeypatch.setattr("pynvml.nvmlDeviceGetHandleByIndex", cards.__getitem__)
    monkeypatch.setattr("pynvml.nvmlDeviceGetMemoryInfo", lambda card: card)
    assert devices.free_device_memory(card) == 5 * 2**30


@pytest.mark.parametrize(("backend", "count"), [("cpu", 6), ("gpu", 6), ("gpu", 4)])
def test_periodic_work_has_no_branch_on_a_gpu_if_calls_hold_whole_periods(
    backend, count, monkeypatch
):
    @frugalrl.jit_update
    def update(args, state, batch):
        number, total = state
        total = frugalrl.every(3, number, lambda total: total + batch.sum(), total)
        return [number + 1, total], batch + total

    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    args, state, results = parse(f"--updates-per-call {count} --batch-size 1"), [0, 0], []
    for batch in np.arange(1, 13).reshape(-1, count):
        state, result = update(args, state, batch)
        results += result.tolist()
    assert results == [2, 3, 4, 9, 10, 11, 19, 20, 21, 32, 33, 34]
    has_branch = "cond[" in str(update.jitted.trace(args, state, batch).jaxpr)
    assert has_branch == ((backend, count) != ("gpu", 6))
