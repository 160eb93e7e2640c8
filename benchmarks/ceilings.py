"""Runs a script as its command would, and times it beside its own parts. For speed.py.

It prints a line of JSON at the first step, and another once warm. Then for each number of seconds
that it reads, it trains that long, times the parts, and prints the steps a second of each.
"""

import argparse
import json
import runpy
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

import frugalrl
from frugalrl.cli.main import main
from frugalrl.run.algorithm import build_envs
from frugalrl.run.lifecycle import Lifecycle

Script = dict[str, Any]  # its globals


def tell(**facts: Any) -> None:
    print(json.dumps(facts), file=sys.__stdout__, flush=True)


def no_update(args: Any, state: Any, batch: Any) -> Any:
    jax.block_until_ready(jax.device_put((batch.obs, batch.next_obs)))  # they do have to arrive
    return state, np.zeros(len(batch.rewards)), {}


def calls_per_second(call: Callable[[], object], seconds: float) -> float:
    jax.block_until_ready(call())
    started, calls = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        result, calls = call(), calls + 1
    jax.block_until_ready(result)
    return calls / (time.perf_counter() - started)


class Watcher:
    """Pauses one run between rounds. A round ends at an update, so it holds whole cycles."""

    def __init__(self, script: Script, args: Any, no_op: bool) -> None:
        self.script, self.args, self.no_op = script, args, no_op
        self.updates = {name: script[name] for name in script.keys() & {"update", "gradients"}}
        self.inputs: dict[str, Any] = {}  # of the last call of each
        self.workers = getattr(args, "num_workers", 1)
        self.started = self.seconds = 0.0
        self.first_step = self.calls = 0
        self.has_stepped = self.has_just_updated = False

    def train(self) -> None:
        end_round, keep_going = Lifecycle.end_round, Lifecycle.keep_going
        has_time_for = Lifecycle.has_time_for

        def watched_end_round(life: Lifecycle, results: Any, waits: bool) -> None:
            end_round(life, results, waits)
            if not self.has_stepped:
                device = jax.devices()[0]
                tell(first_step_at=time.time(), platform=device.platform, device=device.device_kind)
            self.has_stepped = True

        def watched_keep_going(life: Lifecycle) -> bool:  # A3C's workers are at rest here
            if self.has_just_updated and self.is_time():
                self.pause(life.progress.step, jax.block_until_ready(life.state))
            self.has_just_updated = False
            return keep_going(life)

        def watched_has_time_for(life: Lifecycle, steps: int) -> bool:
            return not self.is_time() and has_time_for(life, steps)

        spies = {name: partial(self.spy, name) for name in self.updates}
        with (
            patch.dict(self.script, spies),
            patch.object(Lifecycle, "end_round", watched_end_round),
            patch.object(Lifecycle, "keep_going", watched_keep_going),
            patch.object(Lifecycle, "has_time_for", watched_has_time_for),
        ):
            self.script["train"](self.args)

    def spy(self, name: str, args: Any, state: Any, *data: Any) -> Any:
        self.inputs[name] = data
        if name == "update":
            self.calls += 1
            self.has_just_updated = True
        if self.no_op:
            self.updates[name].count += args.updates_per_call  # or DQN would stay at its first
            return no_update(args, state, *data)
        return self.updates[name](args, state, *data)

    def is_time(self) -> bool:
        return time.perf_counter() >= self.started + self.seconds

    def pause(self, step: int, state: Any) -> None:
        steps = step - self.first_step
        speeds = {"script": steps / (time.perf_counter() - self.started)}
        if self.seconds and not self.no_op:
            speeds["update"] = self.updates_alone(state) * steps / self.calls
            speeds["environments"] = self.environments_alone()
        tell(**speeds)
        self.seconds = float(input())
        self.started, self.first_step, self.calls = time.perf_counter(), step, 0

    @cached_property
    def envs(self) -> frugalrl.Envs:
        count = self.args.num_envs * self.workers
        return build_envs(self.script["make_envs"], self.args, count, self.args.seed)

    def environments_alone(self) -> float:
        envs, count = self.envs, self.envs.num_envs
        envs.action_space.seed(self.first_step)
        drawn = np.array([envs.action_space.sample() for _ in range(count + 256)])
        starts = iter(np.random.default_rng(1).integers(256, size=10**6).tolist())
        calls = calls_per_second(lambda: envs.step(drawn[next(starts) :][:count]), self.seconds / 2)
        return count * calls

    def updates_alone(self, state: Any) -> float:
        """Calls a second. A3C's update has two parts, and runs in as many threads as it has."""
        state, inputs = jax.device_put((state, self.inputs), may_alias=False)  # it is donated
        args, update = self.args, self.updates["update"].jitted  # which the run does not count

        def call() -> Any:
            nonlocal state
            if "gradients" in inputs:
                grads, _ = self.updates["gradients"].jitted(args, state, *inputs["gradients"])
                return update(args, state, grads, *inputs["update"][1:])
            state, *rest = update(args, state, *inputs["update"])
            return rest

        with ThreadPoolExecutor(self.workers) as threads:
            timed = partial(calls_per_second, seconds=self.seconds / 2)
            return sum(threads.map(timed, [call] * self.workers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-op", action="store_true", help="leave DQN's update out")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    def watched_main(
        args_type: Any, presets: Any, train: Any, algorithm: frugalrl.Algorithm
    ) -> None:
        def watched_train(args: Any) -> None:
            Watcher(train.__globals__, args, options.no_op).train()

        main(args_type, presets, watched_train, algorithm=algorithm)

    sys.argv = options.command
    with patch.object(frugalrl, "main", watched_main), redirect_stdout(sys.stderr):
        runpy.run_path(sys.argv[0], run_name="__main__")
