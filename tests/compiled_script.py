"""A script with no host environments. Its loop is compiled, and it evaluates by itself.

The task is to guess 3, in episodes of one step.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

import frugalrl

CHUNK = 10


@dataclass(frozen=True, kw_only=True)
class Args(frugalrl.AlgorithmArgs):
    env_id: str = "Guess"
    total_timesteps: frugalrl.Count = 60


PRESETS = {}


class State(NamedTuple):
    model: jax.Array
    key: jax.Array


def init_state(args, spec):
    return State(model=jnp.zeros(()), key=jax.random.key(args.seed))


@frugalrl.jit_update
def update(args, state, target):
    error = target - state.model
    return state._replace(model=state.model + 0.1 * error), -(error**2)


@partial(jax.jit, static_argnums=0)
def learn(args, state):
    key, noise_key = jax.random.split(state.key)
    targets = 3 + 0.01 * jax.random.normal(noise_key, (CHUNK,))
    return jax.lax.scan(partial(update, args), state._replace(key=key), targets)


ALGORITHM = frugalrl.Algorithm(
    init_state=init_state,
    update=update,
    evaluate=lambda args, model, key: jnp.full(args.eval_episodes, -((3 - model) ** 2)),
    policy=lambda args, model, obs, key: model + obs[:, 0],
)


def train(args):
    with frugalrl.open_run(args, ALGORITHM) as run:
        state = run.state(init_state)
        while run.keep_going(state):
            state, rewards = learn(args, state)
            run.count_steps(CHUNK, updates=CHUNK, episodes=[(reward, 1) for reward in rewards])


if __name__ == "__main__":
    frugalrl.main(Args, PRESETS, train, algorithm=ALGORITHM)
