"""A script with no network. It names the sign of a number, and folds all it sees into its state.

So two of its runs have one digest only if they saw the same observations and rewards in one order.
"""

import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import frugalrl


@dataclass(frozen=True, kw_only=True)
class Args(frugalrl.AlgorithmArgs):
    env_id: str = "CartPole-v1"
    total_timesteps: frugalrl.Count = 80


PRESETS = {}


class State(NamedTuple):
    model: Any


def init_state(args, spec):
    return State({"checksum": np.zeros((), np.uint32)})


def policy(args, model, obs, key):
    """The first of the last three numbers: in `living_envs:Sign`, stacked or not, the right one."""
    numbers = obs.reshape(len(obs), -1)[:, -3:]
    return (numbers[:, 0] > 0).astype(np.int32)


def collect(args, envs, model, actor, step):
    return envs.step(policy(args, model, envs.obs, None))


ALGORITHM = frugalrl.Algorithm(
    make_envs=lambda args, **options: frugalrl.make_envs(args.env_id, **options),
    init_state=init_state,
    update=frugalrl.jit_update(lambda args, state, batch: state),
    policy=policy,
)


def train(args):
    with frugalrl.open_run(args, ALGORITHM) as run:
        state = run.state(init_state)
        actors = run.actors(lambda args, envs: {}, collect)
        while run.keep_going(state):
            new = actors.collect(state.model)
            seen = new.next_obs.tobytes() + new.rewards.tobytes()
            checksum = zlib.crc32(seen, int(state.model["checksum"]))
            state = State({"checksum": np.array(checksum, np.uint32)})


if __name__ == "__main__":
    frugalrl.main(Args, PRESETS, train, algorithm=ALGORITHM)
