"""DDPG (Lillicrap et al. 2016): a deterministic actor that climbs a learned Q-function.

    python ddpg.py --env-id HalfCheetah-v4

The recipe, the metrics and the results are in docs/ddpg.md.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

import frugalrl
from frugalrl import Count, Envs, Fraction, NonNegative, Positive, Run, Step, Whole
from replay import Batch, Replay


@dataclass(frozen=True, kw_only=True)
class Args(frugalrl.ActorArgs):
    """Train DDPG. All steps are agent steps, summed over the environments."""

    env_id: str = "HalfCheetah-v4"
    """the environment: an envpool or Gymnasium id, or module:id for your own"""
    total_timesteps: Count = 1_000_000
    """steps to train for"""
    num_envs: Count = 1
    """environments that step together"""

    hidden_sizes: tuple[Count, ...] = (256, 256)
    """hidden layers of the actor and of the critic"""
    layer_norm: bool = True
    """normalise the critic's hidden layers"""

    gamma: Fraction = 0.99
    """the discount"""
    n_step: Count = 1
    """rewards summed before bootstrapping"""
    learning_rate: Positive = 1e-3
    """Adam's step size"""
    batch_size: Count = 256
    """transitions in an update"""
    learning_starts: Whole = 10_000
    """steps of random actions before the first update"""
    updates_per_step: Positive = 1.0
    """updates that each later step earns"""
    updates_per_call: Count = 16
    """updates that wait for each other, to run in one jitted call"""
    policy_frequency: Count = 2
    """updates of the critic for each one of the actor and the targets"""
    tau: Fraction = 0.01
    """how far the target networks move to the online ones"""

    buffer_size: Annotated[int, frugalrl.Range(1, 10**9, "from 1 to 1e9")] = 1_000_000
    """transitions in the replay"""
    prioritized_replay: bool = False
    """sample in proportion to |TD error| ** alpha"""
    priority_alpha: Fraction = 0.6
    """how much the priorities count"""
    priority_beta: Fraction = 0.4
    """exponent of the importance weights at the start; it rises to 1 over the run"""

    noise: Literal["gaussian", "ou"] = "gaussian"
    """exploration noise: fresh at each step, or an Ornstein-Uhlenbeck process"""
    exploration_noise: NonNegative = 0.1
    """deviation of each step's fresh noise, where actions range from -1 to 1"""
    ou_theta: Fraction = 0.15
    """the share of the Ornstein-Uhlenbeck noise that fades at each step"""
    exploration_spread: Positive = 1.0
    """the last Ray actor's noise, as a multiple of the first's; a geometric ladder between"""


PRESETS: dict[str, dict[str, Any]] = {
    "cleanrl": dict(layer_norm=False, learning_rate=3e-4, learning_starts=25_000, tau=0.005),
}


class ActorNetwork(nn.Module):
    sizes: tuple[int, ...]
    action_size: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for size in self.sizes:
            x = nn.relu(nn.Dense(size)(x))
        return nn.tanh(nn.Dense(self.action_size)(x))


class QNetwork(nn.Module):
    sizes: tuple[int, ...]
    layer_norm: bool

    @nn.compact
    def __call__(self, obs: jax.Array, actions: jax.Array) -> jax.Array:
        x = jnp.concatenate([obs, actions], axis=1)
        for size in self.sizes:
            x = nn.Dense(size)(x)
            x = nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)
        return nn.Dense(1)(x)[:, 0]


class Model(struct.PyTreeNode):
    """All that acting needs. This is what gets saved."""

    network: ActorNetwork = struct.field(pytree_node=False)
    params: Any
    bounds: jax.Array  # [2, action_size]; the networks and the replay work from -1 to 1

    def actions(self, obs: Any) -> jax.Array:
        return jnp.asarray(self.network.apply(self.params, obs))


class State(struct.PyTreeNode):
    model: Model
    q_params: Any
    target_params: Any
    target_q_params: Any
    opt_state: optax.OptState
    q_opt_state: optax.OptState
    updates: jax.Array
    actor_loss: jax.Array  # the latest, as not every update has one


def q_values(args: Args, params: Any, obs: Any, actions: Any) -> jax.Array:
    return jnp.asarray(QNetwork(args.hidden_sizes, args.layer_norm).apply(params, obs, actions))


def make_optimizer(args: Args) -> optax.GradientTransformation:
    return optax.adam(args.learning_rate)


@partial(jax.jit, static_argnames="args")
def init_state(args: Args, obs: np.ndarray, bounds: np.ndarray) -> State:
    key, q_key = jax.random.split(jax.random.key(args.seed))
    network = ActorNetwork(args.hidden_sizes, bounds.shape[1])
    params = network.init(key, obs[:1])
    q_params = QNetwork(args.hidden_sizes, args.layer_norm).init(q_key, obs[:1], bounds[:1])
    model, init = Model(network, params, jnp.asarray(bounds)), make_optimizer(args).init
    counters = jnp.zeros((), int), jnp.zeros(())
    return State(model, q_params, params, q_params, init(params), init(q_params), *counters)


def td_targets(args: Args, state: State, batch: Batch) -> jax.Array:
    next_actions = state.model.replace(params=state.target_params).actions(batch.next_obs)
    next_values = q_values(args, state.target_q_params, batch.next_obs, next_actions)
    return batch.rewards + batch.discounts * next_values


def critic_loss(
    q_params: Any, args: Args, batch: Batch, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The loss, and the Q-values of the actions taken."""
    q = q_values(args, q_params, batch.obs, batch.actions)
    return jnp.mean(batch.weights * (q - targets) ** 2), q


def actor_loss(params: Any, args: Args, state: State, batch: Batch) -> jax.Array:
    actions = state.model.replace(params=params).actions(batch.obs)
    return -q_values(args, state.q_params, batch.obs, actions).mean()


def update_actor_and_targets(args: Args, batch: Batch, state: State) -> State:
    loss, grads = jax.value_and_grad(actor_loss)(state.model.params, args, state, batch)
    changes, opt_state = make_optimizer(args).update(grads, state.opt_state)
    params = optax.apply_updates(state.model.params, changes)
    return state.replace(
        model=state.model.replace(params=params),
        opt_state=opt_state,
        target_params=optax.incremental_update(params, state.target_params, args.tau),
        target_q_params=optax.incremental_update(state.q_params, state.target_q_params, args.tau),
        actor_loss=loss,
    )


def update_once(args: Args, state: State, batch: Batch) -> tuple[State, tuple[jax.Array, Any]]:
    targets = td_targets(args, state, batch)
    (loss, q), grads = jax.value_and_grad(critic_loss, has_aux=True)(
        state.q_params, args, batch, targets
    )
    changes, q_opt_state = make_optimizer(args).update(grads, state.q_opt_state)
    q_params = optax.apply_updates(state.q_params, changes)
    state = state.replace(q_params=q_params, q_opt_state=q_opt_state)
    is_due = state.updates % args.policy_frequency == 0
    state = jax.lax.cond(is_due, partial(update_actor_and_targets, args, batch), lambda s: s, state)
    metrics = {
        "losses/qf1_loss": loss,
        "losses/qf1_values": q.mean(),
        "losses/actor_loss": state.actor_loss,
    }
    return state.replace(updates=state.updates + 1), (jnp.abs(q - targets), metrics)


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def update(args: Args, state: State, batch: Batch) -> tuple[State, jax.Array, dict[str, jax.Array]]:
    """An update for each `batch_size` rows. Returns the new state, each |TD error|, and metrics."""
    batches = jax.tree.map(lambda x: x.reshape(-1, args.batch_size, *x.shape[1:]), batch)
    state, results = jax.lax.scan(partial(update_once, args), state, batches)
    errors, metrics = results
    return state, errors.ravel(), jax.tree.map(jnp.mean, metrics)


def to_bounds(actions: Any, bounds: Any) -> Any:
    return bounds[:1] + (actions + 1) / 2 * (bounds[1:] - bounds[:1])


@jax.jit
def policy(model: Model, obs: np.ndarray, key: jax.Array) -> jax.Array:
    """Actions for the environment, without noise."""
    return to_bounds(model.actions(obs), model.bounds)


def calls_owed(args: Args, step: int, updates: int) -> int:
    earned = int(max(step - args.learning_starts, 0) * args.updates_per_step)
    return (earned - updates) // args.updates_per_call


class Actor:
    def __init__(self, args: Args, envs: Envs, run: Run) -> None:
        deviation = args.exploration_noise * args.exploration_spread**run.actor_rank
        self.args, self.envs = replace(args, exploration_noise=deviation), envs
        self.timed = run.timed
        self.act = jax.jit(Model.actions)
        self.rng = np.random.default_rng([args.seed, 1])
        self.noise = np.zeros((envs.num_envs, envs.action_bounds.shape[1]))

    def collect(self, model: Model, step: int) -> Step:
        args, envs = self.args, self.envs
        with self.timed("acting"):
            if step < args.learning_starts:
                actions = self.rng.uniform(-1, 1, self.noise.shape)
            else:
                self.noise *= 1 - args.ou_theta if args.noise == "ou" else 0
                self.noise += self.rng.normal(0, args.exploration_noise, self.noise.shape)
                actions = np.clip(np.asarray(self.act(model, envs.obs)) + self.noise, -1, 1)
        with self.timed("environments"):
            new = envs.step(to_bounds(actions, envs.action_bounds))
        self.noise[new.terminated | new.truncated] = 0
        return new._replace(actions=actions)


def make_envs(args: Args, num_envs: int) -> Envs:
    return frugalrl.make_envs(
        args.env_id,
        num_envs,
        args.seed,
        actions="continuous",
        max_episode_steps=args.max_episode_steps,
    )


def make_actor(args: Args, run: Run, model: Model) -> Actor:
    """On Ray, where each actor has its own --seed."""
    return Actor(args, make_envs(args, args.num_envs), run)


def make_replay(args: Args, envs: Envs) -> Replay:
    return Replay(
        args.buffer_size,
        envs.obs.shape[1:],
        action_shape=envs.action_bounds.shape[1:],
        action_dtype=np.float32,
        alpha=args.priority_alpha if args.prioritized_replay else 0,
        seed=args.seed,
    )


def lower_update(args: Args, envs: Envs) -> jax.stages.Lowered:
    """The update on shapes alone, from which the memory is planned."""
    state = init_state.eval_shape(args, envs.obs, envs.action_bounds)
    batch = make_replay(args, envs).blank_batch(args.updates_per_call * args.batch_size)
    return update.lower(args, state, batch)


def train(args: Args) -> None:
    with make_envs(args, args.num_envs) as envs, Run(args, envs) as run:
        run.plan_memory(lower_update, make_replay)
        state = frugalrl.call_once(init_state, args, envs.obs, envs.action_bounds)
        replay, actor = make_replay(args, envs), Actor(args, envs, run)
        state = run.restore(state, replay=replay, actor=actor)
        actors = run.actors(actor, make_actor, replay, state.model)
        run.evaluate_if_due(policy, state.model)  # one that a stop cut short

        while run.keep_going(state):
            new = actors.collect(state.model)  # adds a step of the environments to the replay
            losses = []
            for _ in range(calls_owed(args, run.paid_steps + args.num_envs, run.updates)):
                with run.timed("replay"):
                    size = args.updates_per_call * args.batch_size
                    beta = np.interp(run.step, [0, args.total_timesteps], [args.priority_beta, 1])
                    batch = replay.sample(size, n_step=args.n_step, gamma=args.gamma, beta=beta)
                with run.timed("updates"):
                    state, errors, metrics = jax.block_until_ready(update(args, state, batch))
                replay.defer_priorities(batch.indices, errors)
                losses.append(metrics)

            gauges = {"replay/size": len(replay), "replay/bytes": replay.nbytes}
            run.record(new, losses, gauges, updates=len(losses) * args.updates_per_call)
            run.evaluate_if_due(policy, state.model)


def evaluate(args: Args) -> None:
    with make_envs(args, 1) as envs:
        untrained = frugalrl.call_once(init_state, args, envs.obs, envs.action_bounds).model
        frugalrl.evaluate_saved(args, envs, policy, untrained)


if __name__ == "__main__":
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each result is needed at once
    frugalrl.main(Args, PRESETS, train, evaluate)
