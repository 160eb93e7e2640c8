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
from frugalrl.run.threads import Crew

Script = dict[str, Any]  # its globals


def tell(**facts: Any) -> None:
    print(json.dumps(facts), file=sys.__stdout__, flush=True)


def no_update(args: Any, state: Any, batch: Any) -> Any:
    jax.block_until_ready(batch)  # the frames do have to arrive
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
        self.jitted = {name: script[name] for name in script.keys() & {"update", "gradients"}}
        self.inputs: dict[str, Any] = {}  # of the last call of each
        self.workers = getattr(args, "num_workers", 1)
        self.started = self.seconds = 0.0
        self.first_step = self.calls = 0
        self.has_stepped = self.has_just_updated = False

    def train(self) -> None:
        record, keep_going, rounds = frugalrl.Run.record, frugalrl.Run.keep_going, Crew.rounds

        def watched_record(run: Any, step: Any, losses: Any, *rest: Any, **more: Any) -> None:
            record(run, step, losses, *rest, **more)
            if not self.has_stepped:
                device = jax.devices()[0]
                tell(first_step_at=time.time(), platform=device.platform, device=device.device_kind)
            self.has_stepped, self.has_just_updated = True, bool(losses)
            self.calls += len(losses)

        def watched_keep_going(run: Any, state: Any) -> bool:
            if self.has_just_updated and self.is_time():
                self.pause(run.step, jax.block_until_ready(state))
            return keep_going(run, state)

        def watched_rounds(crew: Crew, jobs: Any, may_start: Any) -> Any:
            return rounds(crew, jobs, lambda running: not self.is_time() and may_start(running))

        spies: Script = {name: partial(self.spy, name) for name in self.jitted}
        for name, spy in spies.items():
            spy.lower = self.jitted[name].lower
        with (
            patch.dict(self.script, spies),
            patch.multiple(frugalrl.Run, record=watched_record, keep_going=watched_keep_going),
            patch.object(Crew, "rounds", watched_rounds),
        ):
            self.script["train"](self.args)

    def spy(self, name: str, args: Any, state: Any, *data: Any) -> Any:
        self.inputs[name] = data
        return (no_update if self.no_op else self.jitted[name])(args, state, *data)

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
        return self.script["make_envs"](self.args, self.args.num_envs * self.workers)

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
        args, update = self.args, self.jitted["update"]

        def call() -> Any:
            nonlocal state
            if "gradients" in inputs:
                grads, _ = self.jitted["gradients"](args, state.model, *inputs["gradients"])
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

    def watched_main(args_type: Any, presets: Any, train: Any, evaluate: Any) -> None:
        def watched_train(args: Any) -> None:
            Watcher(train.__globals__, args, options.no_op).train()

        main(args_type, presets, watched_train, evaluate)

    sys.argv = options.command
    with patch.object(frugalrl, "main", watched_main), redirect_stdout(sys.stderr):
        runpy.run_path(sys.argv[0], run_name="__main__")
