"""Gymnasium environments in worker processes."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ENVIRONMENT
from made_to_order import play

from frugalrl import make_envs
from frugalrl.errors import explanation


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def workers():
    return [int(path.stem) for path in Path().glob("*.pid")]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def script(text):
    Path("script.py").write_text(text)
    options = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    with subprocess.Popen(
        [sys.executable, "script.py"], env=os.environ | ENVIRONMENT, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_results_do_not_depend_on_the_number_of_processes():
    def course(processes):
        keywords = dict(processes=processes, structured=True)
        with make_envs("user_envs:BothRandoms", 5, 0, **keywords) as envs:
            steps, snapshot = play(envs, 15), json.loads(json.dumps(envs.snapshot()))
            envs.restart(snapshot, 75)
            steps += play(envs, 15)
            numbers = [episode.numbers for step in steps for episode in step.episodes]
            return steps, snapshot, numbers, envs.info, envs.protocol

    np.testing.assert_equal(course(2), course(0))
    np.testing.assert_equal(course(3), course(1))


def test_pictures_and_videos_cross_over():
    keywords = dict(frame_size=(5,), frame_stack=2, render=True)
    with (
        make_envs("tiny_envs:Catch-v0", 2, 0, **keywords) as here,
        here.remake(2, 0, processes=8, render=True) as there,
    ):
        np.testing.assert_equal(play(here, 6), play(there, 6))
        assert np.array_equal(here.render(), there.render())


@pytest.mark.parametrize(
    ("deed", "message"),
    [
        ("raise", "raised ConnectionError: the game has gone"),
        ("exit", "exit status 7"),
        ("die", "killed by SIGKILL"),
    ],
)
def test_a_failing_worker_is_explained_and_a_snapshot_can_still_be_taken(deed, message):
    with make_envs("user_envs:Fragile", 2, 0, processes=2, env_kwargs=(f"deed={deed}",)) as envs:
        with pytest.raises((ConnectionError, RuntimeError)) as caught:
            for _ in range(3):
                envs.step([1, 0])
        snapshot = envs.snapshot()
    assert caught.value.is_environments_fault
    assert explanation(caught.value).startswith("the environment user_envs:Fragile")
    assert message in explanation(caught.value)
    assert deed != "raise" or "in pay" in str(caught.value.__cause__)
    assert len(workers()) == 2 and not any(map(is_running, workers()))
    with make_envs("user_envs:Fragile", 2, 0) as envs:
        envs.restart(snapshot, 4)


def test_a_failure_at_the_start_leaves_no_process():
    before = psutil.Process().children()
    with pytest.raises(RuntimeError, match="already in use"):
        make_envs("user_envs:OpensOnce", 3, 0, processes=2)
    assert psutil.Process().children() == before


OWN_SCRIPT = """
import os, signal, sys, threading
import gymnasium as gym
from frugalrl import make_envs
from user_envs import Fragile
print("the script runs", flush=True)

class Mine(Fragile):
    def info(self):
        return {"has_jax": "jax" in sys.modules, "lock": threading.Lock()}

gym.register("Mine-v0", "__main__:Mine")
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: None)
envs = make_envs("Mine-v0", 2, 0, processes=2)
print("ready", flush=True)
input()
envs.step([0, 0])
print(envs.info[0]["has_jax"], envs.info[0]["lock"][:9], all(envs.snapshot()))
"""


def test_workers_run_the_scripts_class_without_the_script_and_outlive_signals():
    with script(OWN_SCRIPT) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["the script runs\n", "ready\n"]
        for number in (signal.SIGINT, signal.SIGTERM):
            os.killpg(process.pid, number)
            for worker in workers():  # as Slurm does
                os.kill(worker, number)
        assert process.communicate("\n")[0] == "False <unlocked True\n"
    assert not any(map(is_running, workers()))  # though the script did not close them


def test_workers_end_when_their_parent_is_killed_even_one_that_hangs():
    text = (
        "from frugalrl import make_envs\n"
        "envs = make_envs('user_envs:Fragile', 2, 0, processes=2, env_kwargs=['deed=hang'])\n"
        "while True: envs.step([1, 0])"
    )
    with script(text):
        wait_until(Path("hanging").exists)
    assert len(workers()) == 2
    wait_until(lambda: not any(map(is_running, workers())))


def test_on_envpool_the_number_changes_nothing(capsys):
    with make_envs("Acrobot-v1", 2, 0, processes=2) as envs:
        assert envs.backend == "envpool"
    assert "--env-processes does nothing" in capsys.readouterr().err
