"""A script with little to compile: it takes steps on `tiny_envs:Const-v0`, and counts them."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import frugalrl


@dataclass(frozen=True, kw_only=True)
class Args(frugalrl.AlgorithmArgs):
    env_id: str = "tiny_envs:Const-v0"
    total_timesteps: frugalrl.Count = 30
    learning_rate: frugalrl.Positive = 0.1
    sizes: tuple[frugalrl.Count, ...] = (1,)
    breaks: bool = False


PRESETS = {}


class State(NamedTuple):
    model: Any


def init_state(args, spec):
    return State({"steps": np.zeros(())})


def collect(args, envs, model, actor, step):
    envs.step([0])


ALGORITHM = frugalrl.Algorithm(
    make_envs=lambda args, **options: frugalrl.make_envs(args.env_id, **options),
    init_state=init_state,
    update=frugalrl.jit_update(lambda args, state, batch: state),
    policy=lambda args, model, obs, key: np.zeros(len(obs), int),
)


def train(args):
    with frugalrl.open_run(args, ALGORITHM) as run:
        state = run.state(init_state)
        actors = run.actors(lambda args, envs: {}, collect)
        if Path("slow").exists():  # like a game that is a program of its own
            game = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            (run.dir / "pids").write_text(f"{os.getpid()} {game.pid}")
        while run.keep_going(state):
            if args.breaks and run.step == 12:
                raise KeyError("a fault of the user's")
            actors.collect(state.model)
            state = State({"steps": np.asarray(state.model["steps"]) + 1})
            time.sleep(0.05 * Path("slow").exists())


if __name__ == "__main__":
    frugalrl.main(Args, PRESETS, train, algorithm=ALGORITHM)
