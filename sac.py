"""SAC (Haarnoja et al. 2018): a stochastic policy rewarded for its entropy, at a tuned temperature.

    python sac.py --env-id HalfCheetah-v4

The recipe and the metrics are in docs/actor-critics.md, the environments in
docs/environments.md, and the results in docs/results.md.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

import frugalrl
from frugalrl import Count, Envs, Fraction, Inputs, Layout, NonNegative, Positive, Spec, Step, Whole
from replay import Batch, Replay


@dataclass(frozen=True, kw_only=True)
class Args(frugalrl.OffPolicyArgs):
    """Train SAC. All steps are agent steps, summed over the environments."""

    env_id: str = "HalfCheetah-v4"
    """the environment: an envpool or Gymnasium id, or module:Class for your own"""
    total_timesteps: Count = 100_000
    """steps to train for"""
    num_envs: Count = 1
    """environments that step together"""
    buffer_size: frugalrl.Size = 1_000_000
    """transitions in the replay"""
    gamma: Fraction = 0.99
    """the discount"""
    tau: Fraction = 0.005
    """how far the target critics move to the online ones"""
    batch_size: frugalrl.Size = 256
    """transitions in an update"""
    learning_starts: Whole = 5_000
    """steps before the first update; their actions are random, unless --init-from is given"""
    policy_lr: Positive = 1e-3
    """Adam's learning rate for the actor"""
    q_lr: Positive = 1e-3
    """Adam's learning rate for the critics and the temperature"""
    policy_frequency: frugalrl.Size = 2
    """updates of the critics for each one of the actor and the temperature"""
    target_network_frequency: frugalrl.Size = 1
    """updates of the critics for each one of their targets"""
    alpha: Positive = 0.2
    """the entropy temperature, or with autotune its initial value"""
    autotune: bool = True
    """tune the temperature until the policy has the target entropy"""

    # Network
    hidden_sizes: tuple[frugalrl.Size, ...] = (256, 256)
    """hidden layers of the actor and of each critic"""
    layer_norm: bool = True
    """layer normalisation in the critics' hidden layers"""

    # Optimisation
    learning_rate: Positive | None = None
    """one learning rate in place of policy-lr and q-lr"""
    updates_per_step: Annotated[float, frugalrl.Range(1e-9, 1e4, "from 1e-9 to 1e4")] = 1.0
    """the update-to-data (replay) ratio: updates per step after learning-starts"""
    updates_per_call: frugalrl.Size = 16
    """updates that are gathered to run in one jitted call"""

    # Replay
    n_step: Annotated[int, frugalrl.Range(1, 10**5, "from 1 to 1e5")] = 3
    """rewards summed before bootstrapping; the steps between get no entropy bonus"""
    prioritized_replay: bool = False
    """prioritized replay (PER): sample in proportion to |TD error| ** alpha"""
    priority_alpha: Fraction = 0.6
    """that alpha; 0 samples uniformly"""
    priority_beta: Fraction = 0.4
    """exponent of the importance weights at the start; it rises to 1 over the run"""
    her: bool = False
    """hindsight experience replay (HER): 4 samples in 5 get a goal that was reached later"""

    # Exploration
    target_entropy: Annotated[float, frugalrl.Range(-100, 0.69, "from -100 to 0.69")] = -1.0
    """autotune's target for each dimension of the action; a uniform one has 0.693"""
    exploration_noise: NonNegative = 1.0
    """multiply the policy's standard deviation by this while collecting"""
    max_hold: Annotated[Count | None, frugalrl.Formerly(1)] = None
    """the most steps that noise is held; by default 32 for an action of one number, and else 1"""
    exploration_spread: Positive = 1.0
    """the last Ray actor's noise, as a multiple of the first's; a geometric ladder between"""

    # Normalisation
    normalize_obs: Annotated[bool, frugalrl.Formerly(False)] = True
    """standardise vectors by their running mean and variance"""
    obs_std: Annotated[Positive | None, frugalrl.Formerly(1.0)] = None
    """the standard deviation that they get; by default the square root of the action's size"""
    normalize_rewards: Annotated[bool, frugalrl.Formerly(False)] = True
    """divide rewards by a batch's root mean square, which is kept until one is 30 times larger"""


PRESETS: dict[str, dict[str, Any]] = {
    "cleanrl": dict(
        total_timesteps=1_000_000,
        layer_norm=False,
        policy_lr=3e-4,
        learning_starts=5_000,
        policy_frequency=1,
        alpha=1.0,
        n_step=1,
        max_hold=1,
        normalize_obs=False,
        normalize_rewards=False,
    ),
    "laptop": dict(
        num_envs=4,
        hidden_sizes=(64, 64),
        policy_lr=6e-3,
        q_lr=6e-3,
        batch_size=128,
        learning_starts=500,
        updates_per_step=0.25,
        tau=0.05,
    ),
    "gpu": dict(
        total_timesteps=1_000_000,
        num_envs=32,
        batch_size=1_024,
        updates_per_step=0.25,
        updates_per_call=8,
    ),
}
MIN_LOG_STD, MAX_LOG_STD = -5, 2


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


class ActorNetwork(nn.Module):
    sizes: tuple[int, ...]
    action_size: int

    @nn.compact
    def __call__(self, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        """The Gaussian's mean and log std, before the squashing."""
        x = encode(inputs)
        for size in self.sizes:
            x = nn.relu(nn.Dense(size)(x))
        mean, raw_std = jnp.split(nn.Dense(2 * self.action_size)(x), 2, axis=1)
        return mean, MIN_LOG_STD + (MAX_LOG_STD - MIN_LOG_STD) * (nn.tanh(raw_std) + 1) / 2


class QNetwork(nn.Module):
    """Two critics that share nothing."""

    sizes: tuple[int, ...]
    layer_norm: bool

    @nn.compact
    def __call__(self, inputs: Inputs, actions: jax.Array) -> jax.Array:
        values = []
        for _ in range(2):
            x = jnp.concatenate([encode(inputs), actions], axis=1)
            for size in self.sizes:
                x = nn.Dense(size)(x)
                x = nn.relu(nn.LayerNorm()(x) if self.layer_norm else x)
            values.append(nn.Dense(1)(x)[:, 0])
        return jnp.stack(values)  # [2, batch]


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

    def standardize(self, rows: Any) -> jax.Array:
        """What has never varied is 0. An epsilon beside the variance would have a unit."""
        scale = jnp.where(self.var > 0, jax.lax.rsqrt(self.var), 0)
        return jnp.clip((rows - self.mean[None]) * scale[None], -10, 10)


class Model(struct.PyTreeNode):
    """All that acting needs. This is what gets saved."""

    network: ActorNetwork = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)  # of an observation
    obs_std: float = struct.field(pytree_node=False)
    params: Any
    bounds: jax.Array  # [2, action_size]; the networks and the replay work from -1 to 1
    obs_moments: RunningMeanStd | None  # of the observations' vectors
    reward_scale: jax.Array | None  # 0 until there is a reward

    def inputs(self, obs: Any) -> Inputs:
        inputs = self.layout.inputs(obs)
        if self.obs_moments is None:
            return inputs
        vector = self.obs_std * self.obs_moments.standardize(inputs.vector)
        return inputs._replace(vector=vector)

    @property
    def reward_unit(self) -> Any:
        """The reward that counts as 1 in learning."""
        scale = self.reward_scale
        return 1.0 if scale is None else jnp.where(scale > 0, scale, 1)

    def sample(self, obs: Any, noise: Any) -> tuple[jax.Array, jax.Array]:
        """Actions and their log densities, from standard normal noise."""
        mean, log_std = map(jnp.asarray, self.network.apply(self.params, self.inputs(obs)))
        x = mean + jnp.exp(log_std) * noise
        log_slope = 2 * (jnp.log(2) - x - nn.softplus(-2 * x))  # of tanh, exact where it is flat
        log_probs = -(noise**2 + jnp.log(2 * jnp.pi)) / 2 - log_std - log_slope
        return nn.tanh(x), log_probs.sum(axis=1)


class State(struct.PyTreeNode):
    model: Model
    q_network: QNetwork = struct.field(pytree_node=False)
    q_params: Any
    target_q_params: Any
    log_alpha: jax.Array
    opt_state: optax.OptState
    q_opt_state: optax.OptState
    alpha_opt_state: optax.OptState
    key: jax.Array
    updates: jax.Array
    actor_metrics: dict[str, jax.Array]  # the latest, as not every update has them


def q_values(state: State, params: Any, obs: Any, actions: Any) -> jax.Array:
    return jnp.asarray(state.q_network.apply(params, state.model.inputs(obs), actions))


def make_optimizer(args: Args, learning_rate: float) -> optax.GradientTransformation:
    return optax.adam(args.learning_rate or learning_rate)  # --learning-rate overrides both


def init_state(args: Args, spec: Spec) -> State:
    key, actor_key, q_key = jax.random.split(jax.random.key(args.seed), 3)
    inputs = spec.layout.inputs(spec.first_obs)
    network = ActorNetwork(args.hidden_sizes, spec.num_actions)
    params = network.init(actor_key, inputs)
    q_network = QNetwork(args.hidden_sizes, args.layer_norm)
    q_params = q_network.init(q_key, inputs, spec.action.zeros(1))
    log_alpha = jnp.log(jnp.float32(args.alpha))
    model = Model(
        network=network,
        layout=spec.layout,
        obs_std=args.obs_std or spec.num_actions**0.5,
        params=params,
        bounds=jnp.asarray(spec.action_bounds),
        obs_moments=RunningMeanStd.empty(inputs.vector.shape[1:]) if args.normalize_obs else None,
        reward_scale=jnp.zeros(()) if args.normalize_rewards else None,
    )
    return State(
        model=model,
        q_network=q_network,
        q_params=q_params,
        target_q_params=q_params,
        log_alpha=log_alpha,
        opt_state=make_optimizer(args, args.policy_lr).init(params),
        q_opt_state=make_optimizer(args, args.q_lr).init(q_params),
        alpha_opt_state=make_optimizer(args, args.q_lr).init(log_alpha),
        key=key,
        updates=jnp.zeros((), int),
        actor_metrics=actor_metrics(*jnp.zeros(3)),
    )


def actor_metrics(loss: jax.Array, alpha_loss: jax.Array, entropy: jax.Array) -> dict[str, Any]:
    return {"losses/actor_loss": loss, "losses/alpha_loss": alpha_loss, "losses/entropy": entropy}


def update_statistics(model: Model, obs: Any, rewards: Any) -> Model:
    """The replay holds raw numbers, so old steps and new ones are scaled alike."""
    if model.obs_moments is not None:
        vectors = model.layout.inputs(obs).vector
        model = model.replace(obs_moments=model.obs_moments.including(vectors))
    if model.reward_scale is not None:
        # It seldom changes, as that inflates the learned values, and the agent avoids its goal.
        root_mean_square = jnp.sqrt(jnp.mean(rewards**2))
        is_outgrown = root_mean_square > 30 * model.reward_scale
        scale = jnp.where(is_outgrown, root_mean_square, model.reward_scale)
        model = model.replace(reward_scale=scale)
    return model


def td_targets(args: Args, state: State, batch: Batch, noise: jax.Array) -> jax.Array:
    next_actions, log_probs = state.model.sample(batch.next_obs, noise)
    next_q = q_values(state, state.target_q_params, batch.next_obs, next_actions).min(axis=0)
    return batch.rewards + batch.discounts * (next_q - jnp.exp(state.log_alpha) * log_probs)


def critic_loss(
    q_params: Any, state: State, batch: Batch, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The sum of the critics' losses, and their Q-values of the actions taken."""
    q = q_values(state, q_params, batch.obs, batch.actions)
    return jnp.mean(batch.weights * jnp.sum((q - targets[None]) ** 2, axis=0)), q


def actor_loss(
    params: Any, args: Args, state: State, batch: Batch, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The loss, and the policy's entropy."""
    actions, log_probs = state.model.replace(params=params).sample(batch.obs, noise)
    q = q_values(state, state.q_params, batch.obs, actions).min(axis=0)
    return jnp.mean(jnp.exp(state.log_alpha) * log_probs - q), -log_probs.mean()


def alpha_loss(log_alpha: jax.Array, entropy: jax.Array, target: float) -> jax.Array:
    return jnp.exp(log_alpha) * (entropy - target)


def update_actor(args: Args, batch: Batch, noise: jax.Array, state: State) -> State:
    """The actor, and then the temperature."""
    loss_and_grads = jax.value_and_grad(actor_loss, has_aux=True)
    (loss, entropy), grads = loss_and_grads(state.model.params, args, state, batch, noise)
    frugalrl.log_norms("actor", state.model.params, grads)
    updates, opt_state = make_optimizer(args, args.policy_lr).update(grads, state.opt_state)
    model = state.model.replace(params=optax.apply_updates(state.model.params, updates))

    target = args.target_entropy * noise.shape[1]
    temperature_loss, grad = jax.value_and_grad(alpha_loss)(state.log_alpha, entropy, target)
    step, alpha_opt_state = make_optimizer(args, args.q_lr).update(grad, state.alpha_opt_state)
    return state.replace(
        model=model,
        opt_state=opt_state,
        log_alpha=state.log_alpha + step if args.autotune else state.log_alpha,
        alpha_opt_state=alpha_opt_state,
        actor_metrics=actor_metrics(loss, temperature_loss, entropy),
    )


@frugalrl.jit_update
def update(args: Args, state: State, batch: Batch) -> tuple[State, jax.Array, dict[str, jax.Array]]:
    """Returns the new state, each |TD error|, and metrics."""
    state = state.replace(model=update_statistics(state.model, batch.obs, batch.rewards))
    unit = state.model.reward_unit
    batch = batch._replace(rewards=batch.rewards / unit)

    key = jax.random.fold_in(state.key, state.updates)
    target_noise, actor_noise = jax.random.normal(key, (2, *batch.actions.shape))
    targets = td_targets(args, state, batch, target_noise)
    loss_and_grads = jax.value_and_grad(critic_loss, has_aux=True)
    (loss, q), grads = loss_and_grads(state.q_params, state, batch, targets)
    frugalrl.log_norms("critic", state.q_params, grads)
    updates, q_opt_state = make_optimizer(args, args.q_lr).update(grads, state.q_opt_state)
    q_params = optax.apply_updates(state.q_params, updates)
    tau = jnp.where(state.updates % args.target_network_frequency == 0, args.tau, 0)
    moved = optax.incremental_update(q_params, state.target_q_params, tau)
    state = state.replace(q_params=q_params, q_opt_state=q_opt_state, target_q_params=moved)

    with_new_actor = partial(update_actor, args, batch, actor_noise)
    state = frugalrl.every(args.policy_frequency, state.updates, with_new_actor, state)
    errors = jnp.abs(q - targets[None])  # [2, batch]
    metrics = {
        "losses/qf1_loss": jnp.mean(batch.weights * errors[0] ** 2),
        "losses/qf2_loss": jnp.mean(batch.weights * errors[1] ** 2),
        "losses/qf_loss": loss / 2,
        "losses/qf1_values": unit * q[0].mean(),
        "losses/qf2_values": unit * q[1].mean(),
        "losses/alpha": jnp.exp(state.log_alpha),
        **state.actor_metrics,
        "charts/reward_scale": unit,
        "charts/actions_at_bounds": (jnp.abs(batch.actions) > 0.9).mean(axis=0).max(),
    }
    return state.replace(updates=state.updates + 1), errors.mean(axis=0), metrics


def to_bounds(actions: Any, bounds: Any) -> Any:
    low, high = bounds[:1], bounds[1:]
    return low + (actions + 1) / 2 * (high - low)


@jax.jit
def sample_actions(model: Model, obs: Any, noise: Any) -> jax.Array:
    actions, _ = model.sample(obs, noise)
    return actions


@partial(jax.jit, static_argnames=("args", "sample"))
def policy(args: Args, model: Model, obs: Any, key: jax.Array, sample: bool = False) -> jax.Array:
    """Actions in an evaluation, or in a loaded agent."""
    actions = sample_actions(model, obs, 0.0)
    if sample:
        actions = sample_actions(model, obs, jax.random.normal(key, actions.shape))
    return to_bounds(actions, model.bounds)


@dataclass
class Actor:
    """What acting carries from step to step. All of it is in the checkpoints."""

    rng: np.random.Generator
    noise: np.ndarray  # [envs, action_size]
    steps_left: np.ndarray  # [envs], for which the noise is held


def init_actor(args: Args, envs: Envs) -> Actor:
    return Actor(
        rng=np.random.default_rng([args.seed, 1]),
        noise=np.zeros((envs.num_envs, envs.action_bounds.shape[1])),
        steps_left=np.zeros(envs.num_envs, int),
    )


def hold_noise(args: Args, actor: Actor, fresh: np.ndarray) -> np.ndarray:
    """Noise that changes at each step cancels itself out, and explores only what is near."""
    # Robots with several joints fall over under held noise, and learn to move on their backs.
    max_hold = args.max_hold or (32 if fresh.shape[1] == 1 else 1)
    if max_hold == 1:
        return fresh
    is_over = actor.steps_left == 0
    steps = actor.rng.zipf(2, len(fresh)).clip(max=max_hold)  # P(k) is like 1/k²
    actor.steps_left = np.where(is_over, steps, actor.steps_left) - 1
    actor.noise = np.where(is_over[:, None], fresh, actor.noise)
    return actor.noise


def collect(args: Args, envs: Envs, model: Model, actor: Actor, step: int) -> Step:
    shape = actor.noise.shape
    if step < args.learning_starts and not args.init_from:
        actions = hold_noise(args, actor, actor.rng.uniform(-1, 1, shape))
    else:
        noise = hold_noise(args, actor, actor.rng.standard_normal(shape, np.float32))
        actions = np.asarray(sample_actions(model, envs.obs, args.exploration_noise * noise))
    new = envs.step(to_bounds(actions, envs.action_bounds))
    return new._replace(actions=actions)


def make_envs(args: Args, **options: Any) -> Envs:
    """For training, evaluation and videos alike. `options` are their number, seed and so on."""
    return frugalrl.make_envs(
        args.env_id, actions="continuous", embed_states=args.embed_states, **options
    )


def make_replay(args: Args, spec: Spec) -> Replay:
    return Replay(
        args.buffer_size,
        spec.obs,
        action_shape=spec.action.shape,
        action_dtype=spec.action.dtype,
        alpha=args.priority_alpha if args.prioritized_replay else 0,
        hindsight=spec.goal_reward() if args.her else None,
        batch_size=args.batch_size,
        updates_per_call=args.updates_per_call,
        n_step=args.n_step,
        gamma=args.gamma,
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
        spread = {"exploration_noise": args.exploration_spread}
        actors = run.actors(init_actor, collect, spread)  # here, or on Ray

        while run.keep_going(state):  # logs, evaluates and saves when it is time to
            beta = args.priority_beta + (1 - args.priority_beta) * run.step / args.total_timesteps
            replay.add_steps(actors.collect(state.model))
            for batch in replay.batches(updates_due(args, run.new_steps), beta=beta):
                state, td_errors, metrics = update(args, state, batch)
                replay.defer_priorities(batch.indices, td_errors)
                run.log(metrics)


if __name__ == "__main__":
    frugalrl.main(Args, PRESETS, train, algorithm=ALGORITHM)
