"""What a step of DQN on Pong costs the main thread, which is what limits a GPU.

python benchmarks/host_time.py

The network is a no-op, and the frames stay on the device. On a CPU, XLA's own threads stand in for
the device. The time inside envpool is left out, and given apart for an emulator on one thread.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from harness import PONG, ROOT, print_machine

import frugalrl
from frugalrl.cli.settings import read_args
from frugalrl.compute import allocator
from frugalrl.envs.pools import Pools
from frugalrl.run.lifecycle import Lifecycle

sys.path.insert(0, str(ROOT))
import dqn_atari

ENVS, WARM_ROUNDS, ROUNDS = 64, 36, 48  # the warm ones include a move of the target
CASES = {"--preset gpu": "--preset gpu", "The defaults": f"--num-envs {ENVS}"}


@jax.jit
def no_network(obs: Any) -> jax.Array:
    return obs[0, 0, 0, 0]


def emulator_seconds() -> float:
    """Of processor time for a step."""
    rng = np.random.default_rng(0)
    with frugalrl.make_envs(PONG, 8, 0, env_kwargs=["num_threads=1"]) as envs:
        started = time.process_time()
        for _ in range(100):
            envs.step(envs.random_actions(rng))
        return (time.process_time() - started) / 800


def main_thread_seconds(flags: str) -> float:
    """Of processor time for a step, so waiting does not count."""
    rng, in_envpool, readings = np.random.default_rng(0), [0.0], list[float]()

    def leaving_out(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any) -> Any:
            started, result = time.thread_time(), method(*given)
            in_envpool[0] += time.thread_time() - started
            return result

        return call

    def end_round(life: Lifecycle, *given: Any, **options: Any) -> None:
        usual_end_round(life, *given, **options)
        readings.append(time.thread_time() - in_envpool[0])

    def no_acting(model: Any, obs: Any, *_: Any) -> np.ndarray:
        no_network(obs)
        return rng.integers(6, size=ENVS)

    def no_update(args: Any, state: Any, batch: Any) -> Any:
        dqn_atari.ALGORITHM.update.count += args.updates_per_call
        return state, np.zeros(len(batch.rewards)), {}

    usual_end_round = Lifecycle.end_round
    flags += f" --env-id {PONG} --frames-on device --eval-episodes 0 --learning-starts {8 * ENVS}"
    flags += " --conv-channels 1 --conv-kernels 8 --conv-strides 8 --hidden-sizes 1"
    flags += f" --total-timesteps {(WARM_ROUNDS + ROUNDS) * ENVS}"
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Pools, "step", leaving_out(Pools.step)),
        patch.object(Pools, "after_ends", leaving_out(Pools.after_ends)),
        patch.object(Lifecycle, "end_round", end_round),
        patch.multiple(dqn_atari, epsilon_greedy=no_acting, update=no_update),
        redirect_stdout(None),
    ):
        words = [*flags.split(), "--run-dir", folder]
        dqn_atari.train(read_args(dqn_atari.Args, dqn_atari.PRESETS, words))
    return (readings[-1] - readings[-1 - ROUNDS]) / (ROUNDS * ENVS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args()
    allocator.keep_freed_memory()
    print_machine()
    print("| Case | Main thread, µs a step | Emulator, µs a step | Ratio |\n|---|---|---|---|")
    for name, flags in CASES.items():
        trials = [(main_thread_seconds(flags), emulator_seconds()) for _ in range(options.trials)]
        main, emulator = map(statistics.median, zip(*trials, strict=True))
        ratio = statistics.median(emulator / main for main, emulator in trials)
        print(f"| {name} | {main * 1e6:.0f} | {emulator * 1e6:.0f} | 1/{ratio:.0f} |", flush=True)
