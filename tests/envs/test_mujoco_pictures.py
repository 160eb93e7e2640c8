"""MuJoCo's pictures on envpool, with and without a driver. A failure may end the process."""

import os
import subprocess
import sys
from ctypes.util import find_library

import pytest
from helpers import ENVIRONMENT

PROGRAM = """
from frugalrl import UsageError, make_envs

def observed(task):
    return make_envs(task, 1, 0, env_kwargs=["from_pixels=True"]).obs

def filmed(task):
    return make_envs(task, 1, 0, render=True).render()

for draw, task in [(observed, "CheetahRun-v1"), (observed, "Hopper-v4"), (filmed, "Swimmer-v4")]:
    try:
        print("a picture" if draw(task).std() > 10 else "a blank")
    except UsageError as error:
        print(error)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="EGL is Linux's way to draw")


def outcomes(**variables):
    env = os.environ | ENVIRONMENT | variables
    return subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True).splitlines()


def test_without_a_driver_the_message_names_the_packages():
    lines = outcomes(__EGL_VENDOR_LIBRARY_FILENAMES="absent.json")
    assert ["apt-get install libegl1" in line for line in lines] == [True] * 3


@pytest.mark.skipif(not find_library("EGL_mesa"), reason="needs Mesa's EGL driver")
def test_with_a_driver_there_are_pictures():
    assert outcomes() == ["a picture"] * 3
