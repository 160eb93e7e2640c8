"""SBEED (Dai et al. 2018): the smoothed Bellman error of trajectories, as a saddle point.

The `mujoco` preset is mostly Trust-PCL (Nachum et al. 2018): it adds that method's penalty for
leaving a lagged policy, learns from the newest steps only, and gives SBEED's dual little weight.

    python sbeed.py --env-id Pendulum-v1
    python sbeed.py --env-id Hopper-v4 --preset mujoco

What it takes to make it learn and the departures from the paper are in docs/sbeed.md, the
environments in docs/environments.md, and the results in docs/results.md.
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
from jax.lax import stop_gradient
from jax.scipy.special import ndtr, ndtri

import frugalrl
from frugalrl import Count, Envs, Fraction, Inputs, Layout, NonNegative, Positive, Spec, Step, Whole
from replay import Replay, Sequences


@dataclass(frozen=True, kw_only=True)
class Args(frugalrl.OffPolicyArgs):
    """Train SBEED, or with --preset mujoco mostly Trust-PCL.

    All steps are agent steps, summed over the environments.
    """

    env_id: str = "Pendulum-v1"
    """the environment: an envpool or Gymnasium id, or module:Class for your own"""
    total_timesteps: Count = 300_000
    """steps to train for"""
    num_envs: Count = 32
    """environments that step together"""
    buffer_size: frugalrl.Size = 1_000_000
    """transitions in the replay; once the early, varied ones leave it, the policy can collapse"""
    gamma: Fraction = 0.98
    """the discount"""
    batch_size: frugalrl.Size = 64
    """sequences in an update"""
    learning_starts: Whole = 2_000
    """steps before the first update"""
    policy_lr: Positive = 1e-3
    """Adam's learning rate for the policy"""
    value_lr: Positive = 5e-3
    """Adam's learning rate for the value and the dual"""
    anneal_lr: bool = True
    """anneal the learning rates linearly to 0 over the run"""

    # Network
    hidden_sizes: tuple[frugalrl.Size, ...] = (64, 64)
    """hidden layers of the policy, the value and the dual"""
    value_scale: Positive = 50.0
    """multiply the value network's output by this; 1 / (1 - gamma) suits rewards of about 1"""
    min_std: Annotated[float, frugalrl.Range(1e-3, 1, "from 0.001 to 1")] = 0.1
    """the policy's least standard deviation, where actions range from -1 to 1"""

    # Loss
    n_step: Annotated[int, frugalrl.Range(1, 1000, "from 1 to 1000")] = 10
    """k: steps in a sequence"""
    entropy_lambda: Positive = 0.02
    """lambda: the scaled reward for a unit of entropy, which smooths the Bellman equation"""
    eta: Fraction = 0.5
    """how much of the variance the dual takes out of the loss; 1 leaves no bias"""
    kl_weight: NonNegative = 0.0
    """weight of the KL penalty to the lagged policy, which keeps steps short; 0 for none"""
    lag_rate: Fraction = 0.05
    """how far the lagged policy moves towards the policy at each update"""

    # Optimisation
    learning_rate: Positive | None = None
    """one learning rate in place of policy-lr and value-lr"""
    updates_per_step: Annotated[float, frugalrl.Range(1e-9, 1e4, "from 1e-9 to 1e4")] = 0.0625
    """the update-to-data (replay) ratio: updates per step after learning-starts"""
    updates_per_call: frugalrl.Size = 8
    """updates that are gathered to run in one jitted call"""

    # Normalisation
    obs_epsilon: Annotated[NonNegative, frugalrl.Formerly(1e-6)] = 0.0
    """added to the running variance by which vectors are standardised"""
    normalize_rewards: Annotated[bool, frugalrl.Formerly(False)] = True
    """divide rewards by a batch's root mean square, which is kept until one is 30 times larger"""


PRESETS: dict[str, dict[str, Any]] = {
    "mujoco": dict(  # mostly Trust-PCL: short steps from a lagged policy, on the newest transitions
        total_timesteps=2_000_000,
        gamma=0.99,
        entropy_lambda=0.02,
        kl_weight=30.0,
        eta=0.1,
        n_step=16,
        policy_lr=3e-4,
        value_lr=1e-3,
        batch_size=128,
        updates_per_step=1 / 32,
        buffer_size=8_000,
        normalize_rewards=False,
    ),
}
MAX_STD = 3.0  # where actions range from -1 to 1
ILLEGAL_LOGIT = -1e9  # has probability 0, and unlike minus infinity stays finite in sums


def encode(inputs: Inputs) -> jax.Array:
    """Each image or grid passes through convolutions, and the vectors join them."""
    features = [inputs.vector]
    features += [nn.Embed(count, 16)(ids) for ids, count in inputs.categories]
    for x in inputs.pictures + inputs.grids:
        x = nn.relu(frugalrl.Conv(16, (8, 8), strides=4)(x))
        x = nn.relu(frugalrl.Conv(32, (4, 4), strides=2)(x))
        x = nn.Dense(64)(x.reshape(*x.shape[:-3], -1))
        features.append(nn.tanh(nn.LayerNorm()(x)))
    return jnp.concatenate(features, axis=-1)


class MLP(nn.Module):
    sizes: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, inputs: Inputs) -> jax.Array:
        x = encode(inputs)
        for size in self.sizes:
            x = nn.relu(nn.Dense(size)(x))
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(x)


class Categorical(NamedTuple):
    logits: jax.Array  # [..., actions]

    def log_prob(self, actions: Any) -> jax.Array:
        return jnp.sum(nn.log_softmax(self.logits) * self.encode(actions), axis=-1)

    def sample(self, uniform: Any) -> jax.Array:
        cdf = nn.softmax(self.logits).cumsum(axis=-1)
        return jnp.sum(cdf[..., :-1] <= uniform * cdf[..., -1:], axis=-1)

    def mode(self) -> jax.Array:
        return self.logits.argmax(axis=-1)

    def encode(self, actions: Any) -> jax.Array:
        return nn.one_hot(actions, self.logits.shape[-1])


class TruncatedGaussian(NamedTuple):
    """Truncated at -1 and 1. Unlike with tanh, an old action at a bound has a moderate density."""

    peak: jax.Array  # [..., action_size]
    std: jax.Array

    def log_prob(self, actions: Any) -> jax.Array:
        log_probs = jax.scipy.stats.norm.logpdf(actions, self.peak, self.std)
        return jnp.sum(log_probs - jnp.log(self.cdf(1) - self.cdf(-1)), axis=-1)

    def sample(self, uniform: Any) -> jax.Array:
        shares = self.cdf(-1) + uniform * (self.cdf(1) - self.cdf(-1))
        return jnp.clip(self.peak + self.std * ndtri(shares.clip(1e-6, 1 - 1e-6)), -1, 1)

    def mode(self) -> jax.Array:
        return self.peak

    def encode(self, actions: Any) -> jax.Array:
        return actions

    def cdf(self, action: float) -> jax.Array:
        return ndtr((action - self.peak) / self.std)


class RunningMeanStd(struct.PyTreeNode):
    """A running mean and variance."""

    mean: jax.Array
    var: jax.Array
    count: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "RunningMeanStd":
        return cls(mean=jnp.zeros(shape), var=jnp.zeros(shape), count=jnp.zeros(()))

    def including(self, rows: Any) -> "RunningMeanStd":
        offsets = rows - rows[:1]  # so that a constant has a variance of exactly 0
        count = self.count + len(rows)
        share = len(rows) / count
        shift = rows[0] - self.mean + offsets.mean(axis=0)
        var = (1 - share) * (self.var + share * shift**2) + share * offsets.var(axis=0)
        return RunningMeanStd(self.mean + share * shift, var, count)

    def standardize(self, rows: Any, epsilon: float) -> jax.Array:
        """What has never varied is 0. Any epsilon but 0 has a unit."""
        scale = jnp.where(self.var > 0, jax.lax.rsqrt(self.var + epsilon), 0)
        _, mean, scale = jnp.broadcast_arrays(rows, self.mean, scale)
        return jnp.clip((rows - mean) * scale, -10, 10)


class Model(struct.PyTreeNode):
    """All that acting needs. This is what gets saved."""

    network: MLP = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)  # of an observation
    min_std: float = struct.field(pytree_node=False)
    obs_epsilon: float = struct.field(pytree_node=False)
    params: Any
    bounds: jax.Array | None  # [2, action_size], or None for discrete actions
    obs_moments: RunningMeanStd  # of the observations' vectors
    reward_scale: jax.Array | None  # 0 until there is a reward

    def inputs(self, obs: Any) -> Inputs:
        inputs = self.layout.inputs(obs)
        return inputs._replace(vector=self.obs_moments.standardize(inputs.vector, self.obs_epsilon))

    @property
    def reward_unit(self) -> Any:
        """The reward that counts as 1 in learning."""
        scale = self.reward_scale
        return 1.0 if scale is None else jnp.where(scale > 0, scale, 1)

    def distribution(self, obs: Any) -> Categorical | TruncatedGaussian:
        outputs = jnp.asarray(self.network.apply(self.params, self.inputs(obs)))
        if self.bounds is None:
            return Categorical(jnp.where(self.layout.mask(obs), outputs, ILLEGAL_LOGIT))
        peak, raw_std = jnp.split(outputs, 2, axis=-1)
        std = self.min_std * (MAX_STD / self.min_std) ** nn.sigmoid(raw_std + 1)  # wide at first
        return TruncatedGaussian(nn.tanh(peak), std)


class State(struct.PyTreeNode):
    model: Model
    value_params: Any
    dual_params: Any
    opt_state: optax.OptState
    lagged_params: Any  # of the policy, or None without --kl-weight


def obs_at(batch: Sequences, steps: Any) -> Any:
    return jax.tree.map(lambda x: x[:, steps], batch.obs)


def scalars(args: Args, params: Any, inputs: Inputs) -> jax.Array:
    """The output of the value's network or of the dual's, which have the same layers."""
    return jnp.asarray(MLP(args.hidden_sizes, 1).apply(params, inputs))[..., 0]


def with_actions(inputs: Inputs, actions: jax.Array) -> Inputs:
    return inputs._replace(vector=jnp.concatenate([inputs.vector, actions], axis=1))


def values(args: Args, model: Model, params: Any, obs: Any) -> jax.Array:
    return args.value_scale * scalars(args, params, model.inputs(obs))


def make_optimizer(args: Args, progress: Any) -> optax.GradientTransformation:
    """For the policy, the value and the dual. Adam undoes the policy gradient's factor lambda."""
    rates = {"policy": args.policy_lr, "value": args.value_lr}
    share = 1 - progress if args.anneal_lr else 1
    adams = {name: optax.adam(share * (args.learning_rate or rate)) for name, rate in rates.items()}
    return optax.multi_transform(adams, ("policy", "value", "value"))


def init_state(args: Args, spec: Spec) -> State:
    policy_key, value_key, dual_key = jax.random.split(jax.random.key(args.seed), 3)
    inputs = spec.layout.inputs(spec.first_obs)
    bounds = None if spec.action_bounds is None else jnp.asarray(spec.action_bounds)
    network = MLP(args.hidden_sizes, spec.num_actions if bounds is None else 2 * spec.num_actions)
    params = network.init(policy_key, inputs)
    value_params = MLP(args.hidden_sizes, 1).init(value_key, inputs)
    dual_inputs = with_actions(inputs, jnp.zeros((1, args.n_step * spec.num_actions)))
    dual_params = MLP(args.hidden_sizes, 1).init(dual_key, dual_inputs)
    model = Model(
        network=network,
        layout=spec.layout,
        min_std=args.min_std,
        obs_epsilon=args.obs_epsilon,
        params=params,
        bounds=bounds,
        obs_moments=RunningMeanStd.empty(inputs.vector.shape[1:]),
        reward_scale=jnp.zeros(()) if args.normalize_rewards else None,
    )
    return State(
        model=model,
        value_params=value_params,
        dual_params=dual_params,
        opt_state=make_optimizer(args, 0).init((params, value_params, dual_params)),
        lagged_params=params if args.kl_weight else None,
    )


def update_statistics(model: Model, obs: Any, rewards: Any) -> Model:
    """The replay holds raw numbers, so old steps and new ones are scaled alike."""
    vectors = model.layout.inputs(obs).vector
    model = model.replace(obs_moments=model.obs_moments.including(vectors))
    if model.reward_scale is not None:
        # It seldom changes, as that inflates the learned values, and the agent avoids its goal.
        root_mean_square = jnp.sqrt(jnp.mean(rewards**2))
        is_outgrown = root_mean_square > 30 * model.reward_scale
        scale = jnp.where(is_outgrown, root_mean_square, model.reward_scale)
        model = model.replace(reward_scale=scale)
    return model


def sbeed_loss(
    params: Any, args: Args, model: Model, batch: Sequences, lagged_params: Any = None
) -> tuple[jax.Array, Any]:
    """Its gradient is the objective's for the policy and the value, and the dual loss's for rho."""
    policy_params, value_params, dual_params = params
    obs = obs_at(batch, slice(-1))
    policy = model.replace(params=policy_params).distribution(obs)
    log_probs = policy.log_prob(batch.actions)  # [batch, k]
    rewards = batch.rewards - args.entropy_lambda * log_probs
    if lagged_params is not None:
        lagged = model.replace(params=lagged_params).distribution(obs)
        rewards -= args.kl_weight * (log_probs - lagged.log_prob(batch.actions))
    discounts = batch.mask * args.gamma ** jnp.arange(args.n_step)[None]
    first, last = values(args, model, value_params, obs_at(batch, np.array([0, -1]))).T
    deltas = jnp.sum(discounts * rewards, axis=1)  # the paper's delta, a k-step target for `first`
    deltas += jnp.where(batch.terminated, 0, args.gamma ** batch.mask.sum(axis=1) * last)

    # The dual learns only what rho adds to the value, so it need not chase the value's changes.
    taken = (policy.encode(batch.actions) * batch.mask[..., None]).reshape(len(deltas), -1)
    inputs = with_actions(model.inputs(obs_at(batch, 0)), taken)
    rho = stop_gradient(first) + scalars(args, dual_params, inputs)
    bellman_error = jnp.mean((deltas - first) ** 2)
    objective = bellman_error - args.eta * jnp.mean((deltas - stop_gradient(rho)) ** 2)
    dual_loss = jnp.mean((stop_gradient(deltas) - rho) ** 2)
    return objective + dual_loss, {
        "losses/objective": objective,
        "losses/bellman_error": bellman_error,
        "losses/dual_loss": dual_loss,
        "losses/values": model.reward_unit * first.mean(),
        "losses/log_prob": log_probs[:, 0].mean(),
        "charts/reward_scale": model.reward_unit,
    }


@frugalrl.jit_update
def update(args: Args, state: State, batch: Sequences, progress: float) -> tuple[State, Any]:
    """`progress` goes from 0 to 1 over the run."""
    rewards = batch.rewards / jnp.sqrt(batch.mask.mean())  # so the padding's zeros do not count
    state = state.replace(model=update_statistics(state.model, obs_at(batch, 0), rewards))
    batch = batch._replace(rewards=batch.rewards / state.model.reward_unit)

    params = state.model.params, state.value_params, state.dual_params
    gradient = jax.grad(sbeed_loss, has_aux=True)
    grads, metrics = gradient(params, args, state.model, batch, state.lagged_params)
    for network in zip(("policy", "value", "dual"), params, grads, strict=True):
        frugalrl.log_norms(*network)
    updates, opt_state = make_optimizer(args, progress).update(grads, state.opt_state)
    policy_params, value_params, dual_params = optax.apply_updates(params, updates)
    if args.kl_weight:
        lagged_params = optax.incremental_update(policy_params, state.lagged_params, args.lag_rate)
        state = state.replace(lagged_params=lagged_params)
    state = state.replace(
        model=state.model.replace(params=policy_params),
        value_params=value_params,
        dual_params=dual_params,
        opt_state=opt_state,
    )
    return state, metrics


def to_bounds(actions: Any, bounds: Any) -> Any:
    if bounds is None:
        return actions
    low, high = bounds[:1], bounds[1:]
    return low + (actions + 1) / 2 * (high - low)


@jax.jit
def sample_actions(model: Model, obs: Any, uniform: np.ndarray) -> jax.Array:
    return model.distribution(obs).sample(uniform)


@partial(jax.jit, static_argnames=("args", "sample"))
def policy(args: Args, model: Model, obs: Any, key: jax.Array, sample: bool = False) -> jax.Array:
    """Actions in an evaluation, or in a loaded agent."""
    actions = model.distribution(obs).mode()
    if sample:
        uniform = jax.random.uniform(key, actions.reshape(len(actions), -1).shape)
        actions = sample_actions(model, obs, uniform)
    return to_bounds(actions, model.bounds)


@dataclass
class Actor:
    """What acting carries from step to step. All of it is in the checkpoints."""

    rng: np.random.Generator


def init_actor(args: Args, envs: Envs) -> Actor:
    return Actor(rng=np.random.default_rng([args.seed, 1]))


def collect(args: Args, envs: Envs, model: Model, actor: Actor, step: int) -> Step:
    bounds = None if envs.is_discrete else envs.action_bounds
    shape = (envs.num_envs, 1 if bounds is None else bounds.shape[1])
    actions = np.asarray(sample_actions(model, envs.obs, actor.rng.random(shape, np.float32)))
    new = envs.step(to_bounds(actions, bounds))
    return new._replace(actions=actions)


def make_envs(args: Args, **options: Any) -> Envs:
    """For training, evaluation and videos alike. `options` are their number, seed and so on."""
    return frugalrl.make_envs(
        args.env_id, actions="either", embed_states=args.embed_states, **options
    )


def make_replay(args: Args, spec: Spec) -> Replay:
    return Replay(
        args.buffer_size,
        spec.obs,
        action_shape=spec.action.shape,
        action_dtype=spec.action.dtype,
        batch_size=args.batch_size,
        updates_per_call=args.updates_per_call,
        n_step=args.n_step,
        sequences=True,
        seed=args.seed,
    )


def updates_due(args: Args, steps: range) -> float:
    """The update-to-data ratio times the steps after the warm-up. The replay adds up fractions."""
    return args.updates_per_step * sum(step > args.learning_starts for step in steps)


ALGORITHM = frugalrl.Algorithm(
    make_envs=make_envs,
    make_store=make_replay,
    init_state=init_state,
    update=update,
    policy=policy,
)


def train(args: Args) -> None:
    with frugalrl.open_run(args, ALGORITHM) as run:
        state = run.state(init_state)  # new, or from the checkpoint
        replay = run.store("replay", make_replay(args, run.spec))
        actors = run.actors(init_actor, collect)  # here, or on Ray

        while run.keep_going(state):  # logs, evaluates and saves when it is time to
            progress = run.step / args.total_timesteps
            replay.add_steps(actors.collect(state.model))
            for batch in replay.batches(updates_due(args, run.new_steps)):
                state, metrics = update(args, state, batch, progress)
                run.log(metrics)


if __name__ == "__main__":
    frugalrl.main(Args, PRESETS, train, algorithm=ALGORITHM)
