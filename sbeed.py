"""SBEED (Dai et al. 2018): the smoothed Bellman error of trajectories, as a saddle point.

    python sbeed.py --env-id Pendulum-v1

What it takes to make it learn, the departures from the paper and the results are in docs/sbeed.md.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.scipy.special import ndtr, ndtri

import frugalrl
from frugalrl import Count, Envs, Fraction, Positive, Run, Step, Whole
from replay import Pieces, Replay


@dataclass(frozen=True, kw_only=True)
class Args(frugalrl.ActorArgs):
    """Train SBEED. All steps are agent steps, summed over the environments."""

    env_id: str = "Pendulum-v1"
    """the environment: an envpool or Gymnasium id, or module:id for your own"""
    total_timesteps: Count = 300_000
    """steps to train for"""
    num_envs: Count = 32
    """environments that step together"""

    hidden_sizes: tuple[Count, ...] = (64, 64)
    """hidden layers of the policy, the value and the dual"""
    value_scale: Positive = 50.0
    """multiply the value network's output by this; 1 / (1 - gamma) suits rewards of about 1"""
    min_std: Annotated[float, frugalrl.Range(1e-3, 1, "from 0.001 to 1")] = 0.1
    """the policy's least deviation, where actions range from -1 to 1"""

    gamma: Fraction = 0.98
    """the discount"""
    entropy_lambda: Positive = 0.1
    """lambda: the reward for a unit of entropy, which smooths the Bellman equation"""
    eta: Fraction = 0.5
    """how much of the variance the dual takes out of the loss; 1 leaves no bias"""
    n_step: Annotated[int, frugalrl.Range(1, 1000, "from 1 to 1000")] = 10
    """k: steps in a piece of a trajectory"""
    policy_lr: Positive = 1e-3
    """Adam's step size for the policy"""
    value_lr: Positive = 5e-3
    """Adam's step size for the value and the dual"""
    learning_rate: Positive | None = None
    """one step size in place of both"""
    anneal_lr: bool = True
    """lower the step sizes in a straight line to 0 over the run"""
    batch_size: Count = 64
    """pieces in an update"""
    learning_starts: Whole = 2_000
    """steps before the first update"""
    updates_per_step: Positive = 0.0625
    """updates that each later step earns"""
    updates_per_call: Count = 8
    """updates that wait for each other, to run in one jitted call"""

    buffer_size: Annotated[int, frugalrl.Range(1, 10**9, "from 1 to 1e9")] = 1_000_000
    """transitions in the replay; once the early, varied ones leave it, the policy can collapse"""


PRESETS: dict[str, dict[str, Any]] = {}
MAX_STD = 3.0  # where actions range from -1 to 1


class MLP(nn.Module):
    sizes: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for size in self.sizes:
            x = nn.relu(nn.Dense(size)(x))
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(x)


class Categorical(NamedTuple):
    logits: jax.Array  # [..., actions]

    def log_prob(self, actions: Any) -> jax.Array:
        return jnp.sum(nn.log_softmax(self.logits) * self.encode(actions), axis=-1)

    def sample(self, uniform: Any) -> jax.Array:
        return jnp.sum(nn.softmax(self.logits).cumsum(axis=-1)[..., :-1] < uniform, axis=-1)

    def mode(self) -> jax.Array:
        return self.logits.argmax(axis=-1)

    def encode(self, actions: Any) -> jax.Array:
        return nn.one_hot(actions, self.logits.shape[-1])


class CutGaussian(NamedTuple):
    """Cut off at -1 and 1. Unlike with tanh, an old action at a bound has a moderate density."""

    peak: jax.Array  # [..., action_size]
    std: jax.Array

    def log_prob(self, actions: Any) -> jax.Array:
        log_probs = jax.scipy.stats.norm.logpdf(actions, self.peak, self.std)
        return jnp.sum(log_probs - jnp.log(self.below(1) - self.below(-1)), axis=-1)

    def sample(self, uniform: Any) -> jax.Array:
        shares = self.below(-1) + uniform * (self.below(1) - self.below(-1))
        return jnp.clip(self.peak + self.std * ndtri(shares.clip(1e-6, 1 - 1e-6)), -1, 1)

    def mode(self) -> jax.Array:
        return self.peak

    def encode(self, actions: Any) -> jax.Array:
        return actions

    def below(self, action: float) -> jax.Array:
        return ndtr((action - self.peak) / self.std)


class Moments(struct.PyTreeNode):
    """A running mean and variance."""

    mean: jax.Array
    var: jax.Array
    count: jax.Array

    def including(self, rows: Any) -> "Moments":
        count, shift = self.count + len(rows), rows.mean(axis=0) - self.mean
        new = len(rows) / count
        var = (1 - new) * self.var + new * rows.var(axis=0) + new * (1 - new) * shift**2
        return Moments(self.mean + new * shift, var, count)


class Model(struct.PyTreeNode):
    """All that acting needs. This is what gets saved."""

    network: MLP = struct.field(pytree_node=False)
    min_std: float = struct.field(pytree_node=False)
    params: Any
    obs_moments: Moments
    bounds: jax.Array | None  # [2, action_size], or None for discrete actions

    def normalized(self, obs: Any) -> jax.Array:
        moments = self.obs_moments
        mean, var = (jnp.broadcast_to(x, obs.shape) for x in (moments.mean, moments.var))
        return jnp.clip((obs - mean) / jnp.sqrt(var + 1e-6), -10, 10)

    def distribution(self, obs: Any) -> Categorical | CutGaussian:
        outputs = jnp.asarray(self.network.apply(self.params, self.normalized(obs)))
        if self.bounds is None:
            return Categorical(outputs)
        peak, spread = jnp.split(outputs, 2, axis=-1)
        std = self.min_std * (MAX_STD / self.min_std) ** nn.sigmoid(spread + 1)  # wide at first
        return CutGaussian(nn.tanh(peak), std)


class State(struct.PyTreeNode):
    model: Model
    value_params: Any
    dual_params: Any
    opt_state: optax.OptState


def scalars(args: Args, params: Any, x: jax.Array) -> jax.Array:
    return jnp.asarray(MLP(args.hidden_sizes, 1).apply(params, x))[..., 0]


def values(args: Args, model: Model, params: Any, obs: Any) -> jax.Array:
    return args.value_scale * scalars(args, params, model.normalized(obs))


def make_optimizer(args: Args, progress: Any) -> optax.GradientTransformation:
    """For the policy, the value and the dual. Adam undoes the policy gradient's factor lambda."""
    rates = {"policy": args.policy_lr, "value": args.value_lr}
    share = 1 - args.anneal_lr * progress
    adams = {name: optax.adam(share * (args.learning_rate or rate)) for name, rate in rates.items()}
    return optax.multi_transform(adams, ("policy", "value", "value"))


@partial(jax.jit, static_argnames=("args", "num_actions"))
def init_state(args: Args, obs: np.ndarray, bounds: np.ndarray | None, num_actions: int) -> State:
    policy_key, value_key, dual_key = jax.random.split(jax.random.key(args.seed), 3)
    network = MLP(args.hidden_sizes, num_actions if bounds is None else 2 * num_actions)
    params, size = network.init(policy_key, obs[:1]), obs.shape[1]
    value_params = MLP(args.hidden_sizes, 1).init(value_key, obs[:1])
    dual_inputs = jnp.zeros((1, size + args.n_step * num_actions))
    dual_params = MLP(args.hidden_sizes, 1).init(dual_key, dual_inputs)
    moments = Moments(jnp.zeros(size), jnp.ones(size), jnp.zeros(()))
    model = Model(network, args.min_std, params, moments, jax.tree.map(jnp.asarray, bounds))
    opt_state = make_optimizer(args, 0).init((params, value_params, dual_params))
    return State(model, value_params, dual_params, opt_state)


def sbeed_loss(params: Any, args: Args, model: Model, pieces: Pieces) -> tuple[jax.Array, Any]:
    """Its gradient is the objective's for the policy and the value, and the dual loss's for rho."""
    policy_params, value_params, dual_params = params
    policy = model.replace(params=policy_params).distribution(pieces.obs[:, :-1])
    log_probs = policy.log_prob(pieces.actions)  # [batch, k]
    discounts = pieces.mask * args.gamma ** jnp.arange(args.n_step)[None]
    first, last = values(args, model, value_params, pieces.obs[:, np.array([0, -1])]).T
    deltas = jnp.sum(discounts * (pieces.rewards - args.entropy_lambda * log_probs), axis=1)
    deltas += jnp.where(pieces.terminated, 0, args.gamma ** pieces.mask.sum(axis=1) * last)

    # The dual learns only what rho adds to the value, so it need not chase the value's changes.
    held = jax.lax.stop_gradient
    taken = (policy.encode(pieces.actions) * pieces.mask[..., None]).reshape(len(deltas), -1)
    inputs = jnp.concatenate([model.normalized(pieces.obs[:, 0]), taken], axis=1)
    rho = held(first) + scalars(args, dual_params, inputs)
    bellman_error = jnp.mean((deltas - first) ** 2)
    objective = bellman_error - args.eta * jnp.mean((deltas - held(rho)) ** 2)
    dual_loss = jnp.mean((held(deltas) - rho) ** 2)
    return objective + dual_loss, {
        "losses/objective": objective,
        "losses/bellman_error": bellman_error,
        "losses/dual_loss": dual_loss,
        "losses/values": first.mean(),
        "losses/log_prob": log_probs[:, 0].mean(),
    }


def update_once(args: Args, progress: Any, state: State, pieces: Pieces) -> tuple[State, Any]:
    params = state.model.params, state.value_params, state.dual_params
    grads, metrics = jax.grad(sbeed_loss, has_aux=True)(params, args, state.model, pieces)
    changes, opt_state = make_optimizer(args, progress).update(grads, state.opt_state)
    policy_params, value_params, dual_params = optax.apply_updates(params, changes)
    model = state.model.replace(params=policy_params)
    return state.replace(
        model=model, value_params=value_params, dual_params=dual_params, opt_state=opt_state
    ), metrics


@partial(jax.jit, static_argnames="args", donate_argnames="state")
def update(args: Args, state: State, pieces: Pieces, progress: float) -> tuple[State, Any]:
    """An update for each `batch_size` pieces. `progress` goes from 0 to 1 over the run."""
    moments = state.model.obs_moments.including(pieces.obs[:, 0])
    state = state.replace(model=state.model.replace(obs_moments=moments))
    batches = jax.tree.map(lambda x: x.reshape(-1, args.batch_size, *x.shape[1:]), pieces)
    state, metrics = jax.lax.scan(partial(update_once, args, progress), state, batches)
    return state, jax.tree.map(jnp.mean, metrics)


def to_bounds(actions: Any, bounds: Any) -> Any:
    return actions if bounds is None else bounds[:1] + (actions + 1) / 2 * (bounds[1:] - bounds[:1])


@jax.jit
def sample(model: Model, obs: np.ndarray, uniform: np.ndarray) -> jax.Array:
    return model.distribution(obs).sample(uniform)


@jax.jit
def policy(model: Model, obs: np.ndarray, key: jax.Array) -> jax.Array:
    """The most likely actions, for the environment."""
    return to_bounds(model.distribution(obs).mode(), model.bounds)


def calls_owed(args: Args, step: int, updates: int) -> int:
    earned = int(max(step - args.learning_starts, 0) * args.updates_per_step)
    return (earned - updates) // args.updates_per_call


def actions_of(envs: Envs) -> tuple[np.ndarray | None, int]:
    """Their bounds and size, or None and their number."""
    if envs.is_discrete:
        return None, envs.num_actions
    return envs.action_bounds, envs.action_bounds.shape[1]


class Actor:
    def __init__(self, args: Args, envs: Envs, run: Run) -> None:
        self.envs, self.timed = envs, run.timed
        self.rng = np.random.default_rng([args.seed, 1])

    def collect(self, model: Model, step: int) -> Step:
        bounds, size = actions_of(self.envs)
        with self.timed("acting"):
            shape = self.envs.num_envs, 1 if bounds is None else size
            actions = np.asarray(sample(model, self.envs.obs, self.rng.random(shape, np.float32)))
        with self.timed("environments"):
            new = self.envs.step(to_bounds(actions, bounds))
        return new._replace(actions=actions)


def make_envs(args: Args, num_envs: int) -> Envs:
    return frugalrl.make_envs(
        args.env_id, num_envs, args.seed, actions="either", max_episode_steps=args.max_episode_steps
    )


def make_actor(args: Args, run: Run, model: Model) -> Actor:
    """On Ray, where each actor has its own --seed."""
    return Actor(args, make_envs(args, args.num_envs), run)


def make_replay(args: Args, envs: Envs) -> Replay:
    return Replay(
        args.buffer_size,
        envs.obs.shape[1:],
        action_shape=() if envs.is_discrete else envs.action_bounds.shape[1:],
        action_dtype=np.int32 if envs.is_discrete else np.float32,
        seed=args.seed,
    )


def lower_update(args: Args, envs: Envs) -> jax.stages.Lowered:
    """The update on shapes alone, from which the memory is planned."""
    state = init_state.eval_shape(args, envs.obs, *actions_of(envs))
    size = args.updates_per_call * args.batch_size
    return update.lower(args, state, make_replay(args, envs).blank_pieces(size, args.n_step), 0.0)


def train(args: Args) -> None:
    with make_envs(args, args.num_envs) as envs, Run(args, envs) as run:
        run.plan_memory(lower_update, make_replay)
        state = frugalrl.call_once(init_state, args, envs.obs, *actions_of(envs))
        replay, actor = make_replay(args, envs), Actor(args, envs, run)
        state = run.restore(state, replay=replay, actor=actor)
        actors = run.actors(actor, make_actor, replay, state.model)
        run.evaluate_if_due(policy, state.model)  # one that a stop cut short

        while run.keep_going(state):
            new = actors.collect(state.model)  # adds a step of the environments to the replay
            losses, progress = [], run.step / args.total_timesteps
            for _ in range(calls_owed(args, run.paid_steps + args.num_envs, run.updates)):
                with run.timed("replay"):
                    size = args.updates_per_call * args.batch_size
                    pieces = replay.sample_pieces(size, args.n_step)
                with run.timed("updates"):
                    state, metrics = jax.block_until_ready(update(args, state, pieces, progress))
                losses.append(metrics)

            gauges = {"replay/size": len(replay), "replay/bytes": replay.nbytes}
            run.record(new, losses, gauges, updates=len(losses) * args.updates_per_call)
            run.evaluate_if_due(policy, state.model)


def evaluate(args: Args) -> None:
    with make_envs(args, 1) as envs:
        untrained = frugalrl.call_once(init_state, args, envs.obs, *actions_of(envs)).model
        frugalrl.evaluate_saved(args, envs, policy, untrained)


if __name__ == "__main__":
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each result is needed at once
    frugalrl.main(Args, PRESETS, train, evaluate)
