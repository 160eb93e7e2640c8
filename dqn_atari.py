"""DQN (Mnih et al. 2015), with its usual extensions as flags.

They are dueling heads, n-step returns, double Q-learning, prioritized replay (PER) and
self-imitation.

    python dqn_atari.py --env-id PongNoFrameskip-v4
    python dqn_atari.py --env-id PongNoFrameskip-v4 --preset laptop

The recipe and the metrics are in docs/dqn.md, the environments in
docs/environments.md, and the results in docs/results.md.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

import frugalrl
from frugalrl import Count, Envs, Fraction, NonNegative, Positive, Spec, Step, UsageError, Whole
from replay import Batch, Replay


@dataclass(frozen=True, kw_only=True)
class Args(frugalrl.OffPolicyArgs):
    """Train DQN. All steps are agent steps, summed over the environments."""

    env_id: str = "BreakoutNoFrameskip-v4"
    """the environment: an Atari id, a Gymnasium id, or module:Class for your own"""
    total_timesteps: Count = 200_000
    """steps to train for"""
    learning_rate: Positive = 1e-3
    """Adam's learning rate"""
    num_envs: Count = 8
    """environments that step together"""
    buffer_size: frugalrl.Size = 100_000
    """transitions in the replay"""
    gamma: Fraction = 0.995
    """the discount"""
    tau: Fraction = 1.0
    """how far the target network moves to the online one; 1 copies it"""
    target_network_frequency: Count = 400
    """steps between updates of the target network"""
    batch_size: frugalrl.Size = 128
    """transitions in an update"""
    start_e: Fraction = 1.0
    """epsilon, the probability of a random action, at the start"""
    end_e: Fraction = 0.005
    """epsilon in the end, and in evaluations"""
    exploration_fraction: Fraction | None = None
    """the share of total-timesteps from start-e to end-e, in place of exploration-steps"""
    learning_starts: Whole = 2_000
    """steps of warm-up before the first update"""
    train_frequency: Count = 8
    """steps between updates, the inverse of the update-to-data (replay) ratio"""

    # Network
    conv_channels: tuple[frugalrl.Size, ...] = (32, 64, 64)
    """channels of each convolution; flat observations skip the convolutions"""
    conv_kernels: tuple[frugalrl.Size, ...] = (8, 4, 3)
    """kernel size of each convolution"""
    conv_strides: tuple[frugalrl.Size, ...] = (4, 2, 1)
    """stride of each convolution"""
    pad_pictures: Annotated[bool, frugalrl.Formerly(False)] = True
    """pad where a convolution would otherwise miss the last rows or columns"""
    hidden_sizes: tuple[frugalrl.Size, ...] = (512,)
    """dense layers after the convolutions"""
    mlp_sizes: tuple[frugalrl.Size, ...] = (128, 128)
    """dense layers for flat observations"""
    activation: Literal["relu", "leaky_relu", "elu", "gelu", "silu", "tanh"] = "relu"
    """the activation of every hidden layer"""
    layer_norm: bool = True
    """layer normalisation in each hidden dense layer"""
    dueling: bool = True
    """dueling network: separate heads for the state's value and the actions' advantages"""
    bfloat16: bool = False
    """compute the hidden layers in 16 bits, for a GPU; the weights and the heads keep 32"""

    # Loss
    loss: Literal["huber", "mse"] = "mse"
    """the loss on the TD error; huber undervalues a rare large reward"""
    double_q: bool = True
    """double Q-learning: the online network chooses the action that the target one values"""

    # Self-imitation
    imitation_coef: NonNegative = 0.0
    """weight of the loss that repeats actions whose return beat the Q-values; 0 for none"""
    imitation_vf_coef: NonNegative = 0.1
    """within that loss, the weight of raising a Q-value to such a return"""
    imitation_temperature: Positive = 0.02
    """of the softmax over Q-values, which that loss takes for the policy"""
    success_share: Annotated[float, frugalrl.Range(0.01, 0.99, "from 0.01 to 0.99")] = 0.4
    """with that loss, the share of a batch that is drawn from recent steps with high returns"""

    # Optimisation
    anneal_steps: Annotated[Whole, frugalrl.Formerly(0)] = 200_000
    """steps after the warm-up in which the learning rate falls to a tenth; 0 to keep it"""
    adam_eps: Positive = 1e-8
    """Adam's epsilon"""
    max_grad_norm: NonNegative = 0.0
    """clip the gradient to this norm; 0 for no clipping"""
    updates_per_call: Annotated[int, frugalrl.Range(1, 64, "from 1 to 64")] = 1
    """updates that are gathered to run in one jitted call"""

    # Replay
    n_step: Annotated[int, frugalrl.Range(1, 10**5, "from 1 to 1e5")] = 3
    """rewards summed before bootstrapping"""
    prioritized_replay: bool = False
    """prioritized replay (PER): sample in proportion to |TD error| ** alpha"""
    priority_alpha: Fraction = 0.6
    """that alpha; 0 samples uniformly"""
    priority_beta: Fraction = 0.4
    """exponent of the importance weights at the start; it rises to 1 over the run"""
    compress_replay: bool = True
    """compress the replay's frames, without loss"""

    # Exploration
    exploration_steps: Whole = 40_000
    """steps that it takes from start-e to end-e"""
    max_hold: Annotated[Count, frugalrl.Formerly(1)] = 64
    """while all rewards are alike, hold a random action for up to this times epsilon steps"""
    exploration_spread: Positive = 1.0
    """the last Ray actor's end-e, as a multiple of the first's; a geometric ladder between"""

    # Normalisation
    normalize_obs: Annotated[bool, frugalrl.Formerly(False)] = True
    """standardise vectors by their running mean and variance"""
    normalize_rewards: Annotated[bool, frugalrl.Formerly(False)] = True
    """divide rewards by a batch's root mean square, which is kept until one is 30 times larger"""

    # Atari and images
    episodic_life: bool = True
    """on Atari, learn as if a lost life ended the episode"""
    clip_rewards: Literal["atari", "always", "never"] = "atari"
    """where to clip rewards to their sign"""
    frame_size: tuple[Count, ...] | None = None
    """height and width to resize images to; by default 84 84 on Atari, and elsewhere their own"""
    frame_stack: Count | None = None
    """how many of the last images make an observation; by default 4 on Atari, and elsewhere 1"""
    normalize_pixels: bool = True
    """standardise each pixel by its mean and standard deviation in the warm-up"""
    dim_still_pixels: bool = False
    """let those statistics follow the game, and dim pixels that seldom change, such as a score's"""
    max_shift: Annotated[int, frugalrl.Range(0, 100, "from 0 to 100")] = 0
    """augmentation: in updates, shift half of the images at random by up to this many pixels"""
    shift_steps: frugalrl.Size = 10**9
    """steps after the warm-up for which those shifts last"""

    on_atari: ClassVar[dict[str, Any]] = dict(  # the defaults that differ there
        total_timesteps=10_000_000,
        learning_rate=2.5e-4,
        buffer_size=1_000_000,
        gamma=0.99,
        target_network_frequency=1_000,
        batch_size=32,
        learning_starts=8_000,
        loss="huber",
        double_q=False,
        anneal_steps=0,
        max_grad_norm=10.0,
        n_step=5,
        max_hold=1,
        normalize_rewards=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.conv_channels) == len(self.conv_kernels) == len(self.conv_strides):
            raise UsageError("--conv-channels, --conv-kernels and --conv-strides differ in length")
        has_own_steps = self.exploration_steps not in (Args.exploration_steps, SHORT_EXPLORATION)
        if self.exploration_fraction is not None and has_own_steps:
            raise UsageError("--exploration-steps counts only with --exploration-fraction None")


SHORT_EXPLORATION = 16_000  # a preset's value, so --exploration-fraction may replace it
PRESETS: dict[str, dict[str, Any]] = {
    "cleanrl": dict(
        total_timesteps=10_000_000,
        num_envs=1,
        buffer_size=1_000_000,
        gamma=0.99,
        target_network_frequency=1_000,
        batch_size=32,
        double_q=False,
        anneal_steps=0,
        max_hold=1,
        normalize_obs=False,
        normalize_rewards=False,
        clip_rewards="always",
        layer_norm=False,
        dueling=False,
        normalize_pixels=False,
        n_step=1,
        loss="mse",
        learning_rate=1e-4,
        max_grad_norm=0.0,
        learning_starts=80_000,
        train_frequency=4,
        end_e=0.01,
        exploration_fraction=0.1,
    ),
    "laptop": dict(
        total_timesteps=500_000,
        conv_channels=(16, 32),
        conv_kernels=(4, 3),
        conv_strides=(4, 2),
        hidden_sizes=(256,),
        gamma=0.97,
        batch_size=32,
        learning_rate=5e-4,
        buffer_size=100_000,
        on_atari=dict(
            frame_size=(42, 42),
            conv_kernels=(3, 4),
            conv_strides=(3, 2),
            hidden_sizes=(192,),
            learning_rate=7e-4,
            anneal_steps=240_000,
            max_grad_norm=0.0,
            batch_size=48,
            learning_starts=4_000,
            target_network_frequency=500,
            prioritized_replay=True,
            gamma=0.98,
            imitation_coef=1.3,
            dim_still_pixels=True,
            max_shift=1,
            shift_steps=40_000,
            exploration_steps=SHORT_EXPLORATION,
        ),
    ),
    "gpu": dict(
        total_timesteps=10_000_000,
        buffer_size=1_000_000,
        anneal_steps=0,
        num_envs=64,
        batch_size=256,
        train_frequency=64,
        learning_rate=5e-4,
        learning_starts=20_000,
        target_network_frequency=2_000,
    ),
}


def padding(args: Args, x: jax.Array, kernel: int, stride: int) -> str:
    """VALID where the kernel's steps end at the edge, as at 84x84. Elsewhere it loses rows."""
    sides = np.array(x.shape[1:3])
    loses_rows = args.pad_pictures and any((sides - kernel) % stride)
    return "SAME" if loses_rows or min(sides) < 2 * kernel else "VALID"


def shift_at_random(key: jax.Array, images: jax.Array, max_shift: int) -> jax.Array:
    """Half of the images stay in place, or else the network would seldom see what it acts on."""
    corner_key, stay_key = jax.random.split(key)
    margins = (max_shift, max_shift)
    padded = jnp.pad(images, ((0, 0), margins, margins, (0, 0)))  # 0 is a standardised pixel's mean
    corners = jax.random.randint(corner_key, (len(images), 2), 0, 2 * max_shift + 1)
    stays = jax.random.bernoulli(stay_key, 0.5, (len(images), 1))
    corners = jnp.where(stays, max_shift, corners)

    def crop(image: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (*corner, 0), images.shape[1:])

    return jax.vmap(crop)(padded, corners)


class Shift(struct.PyTreeNode):
    """Shifts speed up the first steps. Later they blur the positions that good play needs."""

    key: jax.Array
    steps_left: jax.Array

    def apply(self, images: jax.Array, max_shift: int) -> jax.Array:
        return jnp.where(self.steps_left > 0, shift_at_random(self.key, images, max_shift), images)

    def after(self, steps: int) -> "Shift":
        return Shift(jax.random.split(self.key)[0], jnp.maximum(self.steps_left - steps, 0))


class QNetwork(nn.Module):
    args: Args
    num_actions: int

    @nn.compact
    def __call__(self, inputs: frugalrl.Inputs) -> jax.Array:
        args = self.args
        activation = getattr(nn, args.activation)
        dtype = jnp.bfloat16 if args.bfloat16 else None
        conv = partial(frugalrl.Conv, dtype=dtype)
        features = []
        for x in inputs.pictures:
            layers = zip(args.conv_channels, args.conv_kernels, args.conv_strides, strict=True)
            for channels, kernel, stride in layers:
                edges = padding(args, x, kernel, stride)
                x = activation(conv(channels, (kernel, kernel), stride, edges)(x))
            features.append(x.reshape(len(x), -1))
        for x in inputs.grids:  # each cell counts, so there is no stride
            features.append(activation(conv(16, (3, 3))(x)).reshape(len(x), -1))
        embeddings = [nn.Embed(count, 16)(ids) for ids, count in inputs.categories]
        x = jnp.concatenate([*features, *embeddings, inputs.vector], axis=1, dtype=dtype)
        for size in args.hidden_sizes if features else args.mlp_sizes:
            x = nn.Dense(size, dtype=dtype)(x)
            x = activation(nn.LayerNorm()(x) if args.layer_norm else x)

        # Normalised features are large from the start, so small weights keep the first Q near 0.
        variance = 0.01 if args.layer_norm else 1.0
        init = nn.initializers.variance_scaling(variance, "fan_in", "truncated_normal")
        q = nn.Dense(self.num_actions, kernel_init=init)(x)  # [batch, actions]
        if args.dueling:
            q = nn.Dense(1, kernel_init=init)(x) + q - q.mean(axis=1, keepdims=True)
        return q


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

    network: QNetwork = struct.field(pytree_node=False)
    layout: frugalrl.Layout = struct.field(pytree_node=False)  # of an observation
    params: Any
    pixel_mean: Any  # this and the next three are like a batch of one observation
    pixel_scale: Any
    pixel_var: Any  # this and the next are None without --dim-still-pixels
    pixel_motion: Any  # the mean square of the change in a step
    obs_moments: RunningMeanStd | None  # of the observations' vectors
    reward_scale: jax.Array | None  # 0 until there is a reward

    def standardize(self, image: Any, mean: jax.Array, scale: jax.Array) -> jax.Array:
        x = (to_float(image) - mean) * scale
        return jnp.clip(x, -5, 5) if self.network.args.normalize_pixels else x

    def inputs(self, obs: Any, shift: Shift | None = None) -> frugalrl.Inputs:
        obs = self.layout.map_pictures(self.standardize, obs, self.pixel_mean, self.pixel_scale)
        inputs = self.layout.inputs(obs)
        if shift is not None:
            pictures = [shift.apply(x, self.network.args.max_shift) for x in inputs.pictures]
            inputs = inputs._replace(pictures=pictures)
        if self.obs_moments is None:
            return inputs
        return inputs._replace(vector=self.obs_moments.standardize(inputs.vector))

    @property
    def reward_unit(self) -> Any:
        """The reward that counts as 1 in learning."""
        scale = self.reward_scale
        return 1.0 if scale is None else jnp.where(scale > 0, scale, 1)

    def q_values(self, obs: Any, shift: Shift | None = None) -> jax.Array:
        """In the units of the task's rewards. No maximum is an illegal action's."""
        q = jnp.asarray(self.network.apply(self.params, self.inputs(obs, shift)))
        return jnp.where(self.layout.mask(obs), self.reward_unit * q, -jnp.inf)


class State(struct.PyTreeNode):
    model: Model
    target_params: Any
    opt_state: optax.OptState
    shift: Shift | None = None  # without --max-shift


def to_float(obs: Any) -> Any:
    return obs.astype(np.float32) * np.float32(1 / 255 if obs.dtype == np.uint8 else 1)


def make_optimizer(args: Args) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(args.max_grad_norm) if args.max_grad_norm else optax.identity()
    learning_rate: optax.ScalarOrSchedule = args.learning_rate
    if updates := args.anneal_steps // args.train_frequency:
        learning_rate = optax.linear_schedule(args.learning_rate, args.learning_rate / 10, updates)
    return optax.chain(clip, optax.adam(learning_rate, eps=args.adam_eps))


def init_state(args: Args, spec: Spec) -> State:
    network = QNetwork(args, spec.num_actions)
    inputs = spec.layout.inputs(spec.first_obs)
    params = network.init(jax.random.key(args.seed), inputs)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), spec.first_obs)
    model = Model(
        network=network,
        layout=spec.layout,
        params=params,
        pixel_mean=zeros,
        pixel_scale=jax.tree.map(jnp.ones_like, zeros),
        pixel_var=zeros if args.dim_still_pixels else None,
        pixel_motion=zeros if args.dim_still_pixels else None,
        obs_moments=RunningMeanStd.empty(inputs.vector.shape[1:]) if args.normalize_obs else None,
        reward_scale=jnp.zeros(()) if args.normalize_rewards else None,
    )
    shift = Shift(jax.random.fold_in(jax.random.key(args.seed), 3), jnp.int32(args.shift_steps))
    return State(
        model=model,
        target_params=params,
        opt_state=make_optimizer(args).init(params),
        shift=shift if args.max_shift else None,
    )


def pixel_statistics(args: Args, replay: Replay, leaf: int) -> tuple[jax.Array, jax.Array]:
    """The mean and the scale, which is 1 / std, for one array of the observation."""
    batches = 64
    mean, mean_square = np.zeros(()), np.zeros(())
    white = 0.0  # the value of the brightest pixel
    for _ in range(batches):
        images = jax.tree.leaves(replay.sample(32).obs)[leaf]
        x = to_float(images).astype(np.float64)
        mean = mean + x.mean(axis=0, keepdims=True) / batches
        mean_square = mean_square + (x * x).mean(axis=0, keepdims=True) / batches
        # Other types have no known range: floats may end at 1 or 255, integers anywhere.
        white = 1.0 if images.dtype == np.uint8 else max(white, float(np.abs(x).max()))
    white = white or 1.0
    if not args.normalize_pixels:
        return jnp.zeros(mean.shape), jnp.ones(mean.shape) / white
    variance = np.maximum(mean_square - mean**2, (0.05 * white) ** 2)  # some pixels never change
    return jnp.asarray(mean), jnp.asarray(variance**-0.5)


def fit_pixel_statistics(args: Args, model: Model, replay: Replay) -> Model:
    """Small moving things, such as a ball, then stand out from the background."""
    means, scales = jax.tree.leaves(model.pixel_mean), jax.tree.leaves(model.pixel_scale)
    for leaf in range(len(means)):
        if means[leaf].ndim > 2 and not means[leaf].any():  # --init-from brings its own
            means[leaf], scales[leaf] = pixel_statistics(args, replay, leaf)
    like_obs = partial(jax.tree.unflatten, jax.tree.structure(model.pixel_mean))
    return model.replace(pixel_mean=like_obs(means), pixel_scale=like_obs(scales))


def dimmed_scale(var: jax.Array, motion: jax.Array) -> jax.Array:
    """A ball's pixels change at once, and keep their weight. So do those that never have."""
    weight = jnp.clip((4 * motion + 1e-7) / (var + 1e-7), 0.05, 1)
    return weight * jax.lax.rsqrt(jnp.maximum(var, 0.05**2))


def dim_still_pixels(args: Args, model: Model, batch: Batch) -> Model:
    """A score's large digits would otherwise make each repeat of a situation look new."""

    def moved(averages: Any, rows: Any) -> Any:
        latest = jax.tree.map(lambda x: x.mean(axis=0, keepdims=True), rows)
        return optax.incremental_update(latest, averages, step_size=0.001)

    # Eight rows are enough for so slow an average, and cost little.
    obs, next_obs = jax.tree.map(lambda x: to_float(x[:8]), (batch.obs, batch.next_obs))
    squares = jax.tree.map(lambda x, mean: (x - mean) ** 2, obs, model.pixel_mean)
    changes = jax.tree.map(lambda x, later: (later - x) ** 2 / args.n_step, obs, next_obs)
    var, motion = moved(model.pixel_var, squares), moved(model.pixel_motion, changes)
    return model.replace(
        pixel_mean=moved(model.pixel_mean, obs),
        pixel_scale=jax.tree.map(dimmed_scale, var, motion),
        pixel_var=var,
        pixel_motion=motion,
    )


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


def td_targets(args: Args, state: State, batch: Batch) -> jax.Array:
    next_q = state.model.replace(params=state.target_params).q_values(batch.next_obs)
    choosing_q = state.model.q_values(batch.next_obs) if args.double_q else next_q
    next_values = next_q[jnp.arange(len(next_q)), choosing_q.argmax(axis=1)]
    return batch.rewards + batch.discounts * next_values


def imitation_losses(args: Args, model: Model, all_q: jax.Array, batch: Any) -> jax.Array:
    """Self-imitation (Oh et al. 2018). An unknown return is -inf, and so has no loss."""
    all_q, returns = all_q / model.reward_unit, batch.returns / model.reward_unit
    taken = jnp.arange(len(all_q)), batch.actions
    gains = jax.lax.stop_gradient(nn.relu(returns - all_q.max(axis=1)))
    log_probs = nn.log_softmax(all_q / args.imitation_temperature)[taken]
    policy_losses = -gains * args.imitation_temperature * log_probs
    value_losses = nn.relu(returns - all_q[taken]) ** 2 / 2
    return policy_losses + args.imitation_vf_coef * value_losses


def td_loss(params: Any, args: Args, state: State, batch: Batch) -> tuple[jax.Array, Any]:
    """The loss, with the Q-values of the actions taken and their scaled errors."""
    targets = td_targets(args, state, batch)
    model = state.model.replace(params=params)
    all_q = model.q_values(batch.obs, state.shift)  # [batch, actions]
    q = all_q[jnp.arange(len(targets)), batch.actions]
    errors = (q - targets) / state.model.reward_unit
    losses = optax.huber_loss(errors) if args.loss == "huber" else errors**2
    if args.imitation_coef:
        losses += args.imitation_coef * imitation_losses(args, state.model, all_q, batch)
    return jnp.mean(batch.weights * losses), (q, errors)


@frugalrl.jit_update
def update(args: Args, state: State, batch: Batch) -> tuple[State, jax.Array, dict[str, jax.Array]]:
    """Returns the new state, each |TD error|, and metrics."""
    state = state.replace(model=update_statistics(state.model, batch.obs, batch.rewards))
    params = state.model.params
    loss_and_grads = jax.value_and_grad(td_loss, has_aux=True)
    (loss, (q, errors)), grads = loss_and_grads(params, args, state, batch)
    frugalrl.log_norms("q_network", params, grads)
    updates, opt_state = make_optimizer(args).update(grads, state.opt_state, params)
    model = state.model.replace(params=optax.apply_updates(params, updates))
    if args.normalize_pixels and args.dim_still_pixels:
        model = dim_still_pixels(args, model, batch)
    if state.shift is not None:
        state = state.replace(shift=state.shift.after(args.train_frequency))
    metrics = {
        "losses/td_loss": loss,
        "losses/q_values": q.mean(),
        "charts/reward_scale": model.reward_unit,
    }
    return state.replace(model=model, opt_state=opt_state), jnp.abs(errors), metrics


def update_target(args: Args, state: State, moves: int) -> State:
    tau = 1 - (1 - args.tau) ** moves  # as far as that many moves in a row
    moved = jax.jit(optax.incremental_update)(state.model.params, state.target_params, tau)
    return state.replace(target_params=moved)


def epsilon_greedy(q: jax.Array, key: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """Actions, and which of them are random."""
    explore_key, action_key = jax.random.split(key)
    is_legal = q > -jnp.inf
    picks = jax.random.randint(action_key, (len(q),), 0, is_legal.sum(axis=1))  # among the legal
    random_actions = jnp.argmax(is_legal.cumsum(axis=1) > picks[:, None], axis=1)
    explores = jax.random.uniform(explore_key, (len(q),)) < epsilon
    return jnp.where(explores, random_actions, q.argmax(axis=1)), explores


@jax.jit
def explore(model: Model, obs: Any, key: jax.Array, epsilon: float, step: int) -> jax.Array:
    actions, _ = epsilon_greedy(model.q_values(obs), jax.random.fold_in(key, step), epsilon)
    return actions


@jax.jit
def explore_far(
    model: Model, obs: Any, key: jax.Array, epsilon: float, step: int, held: Any
) -> Any:
    """Epsilon-z-greedy (Dabney et al. 2021). `held` and the result are actions and steps left."""
    last_actions, steps_left = held
    action_key, steps_key = jax.random.split(jax.random.fold_in(key, step))
    q = model.q_values(obs)
    actions, explores = epsilon_greedy(q, action_key, epsilon)
    longest = jnp.maximum(model.network.args.max_hold * epsilon, 1)
    steps = jnp.minimum(1 / jax.random.uniform(steps_key, (len(q),)), longest)  # P(k) is like 1/k²
    steps = jnp.where(explores, steps.astype(int), 1)
    holds = (steps_left > 0) & (q[jnp.arange(len(q)), last_actions] > -jnp.inf)
    return jnp.where(holds, last_actions, actions), jnp.where(holds, steps_left, steps) - 1


def policy(args: Args, model: Model, obs: Any, key: jax.Array, sample: bool = True) -> jax.Array:
    """Actions in an evaluation, or in a loaded agent."""
    if sample:
        return explore(model, obs, key, args.end_e, 0)
    return jax.jit(Model.q_values)(model, obs).argmax(axis=1)


def linear_schedule(start: float, end: float, duration: float, step: int) -> float:
    return end if step >= duration else start + (end - start) * step / duration


def epsilon_at(args: Args, step: int) -> float:
    share = args.exploration_fraction
    duration = args.exploration_steps if share is None else share * args.total_timesteps
    return linear_schedule(args.start_e, args.end_e, duration, step)


@dataclass
class Actor:
    """What acting carries from step to step. All of it is in the checkpoints."""

    key: jax.Array
    rewards_seen: set[float]  # until there are two
    steps_left: Any  # [envs], for which a random action is held
    actions: Any = None  # for the next step


def init_actor(args: Args, envs: Envs) -> Actor:
    key = jax.random.fold_in(jax.random.key(args.seed), 1)
    return Actor(key=key, rewards_seen=set(), steps_left=jnp.zeros(envs.num_envs, int))


def collect(args: Args, envs: Envs, model: Model, actor: Actor, step: int) -> Step:
    """Chooses each action one step ahead, so the environments step while the agent learns."""
    if actor.actions is None or not envs.allows(actor.actions):  # a resume may start new episodes
        actor.actions = explore(model, envs.obs, actor.key, epsilon_at(args, step), 0)
    new = envs.step(actor.actions)
    step += envs.num_envs
    now = model, envs.obs, actor.key, epsilon_at(args, step), step % 2**31
    # Held actions get far, which helps while no reward shows the way. After that they only harm.
    if args.max_hold > 1 and len(actor.rewards_seen) < 2:
        actor.rewards_seen.update(new.rewards.tolist())
        actor.actions, actor.steps_left = explore_far(*now, held=(actor.actions, actor.steps_left))
    else:
        actor.actions = explore(*now)
    envs.send(actor.actions)
    if args.clip_rewards == "always" or (args.clip_rewards == "atari" and envs.is_atari):
        new = new._replace(rewards=np.sign(new.rewards))
    return new


def make_envs(args: Args, **options: Any) -> Envs:
    """For training, evaluation and videos alike. `options` are their number, seed and so on."""
    return frugalrl.make_envs(
        args.env_id,
        actions="discrete",
        episodic_life=args.episodic_life,
        frame_size=args.frame_size,
        frame_stack=args.frame_stack,
        embed_states=args.embed_states,
        **options,
    )


def make_replay(args: Args, spec: Spec) -> Replay:
    return Replay(
        args.buffer_size,
        spec.obs,
        compress=None if args.compress_replay else False,  # None is for images alone
        alpha=args.priority_alpha if args.prioritized_replay else 0,
        success_share=args.success_share if args.imitation_coef else 0,
        batch_size=args.batch_size,
        updates_per_call=args.updates_per_call,
        n_step=args.n_step,
        gamma=args.gamma,
        seed=args.seed,
    )


def times_due(args: Args, steps: range, frequency: int) -> int:
    """How many of these steps are past the warm-up and a multiple of `frequency`."""
    return sum(step > args.learning_starts and step % frequency == 0 for step in steps)


ALGORITHM = frugalrl.Algorithm(
    make_envs=make_envs,
    make_store=make_replay,
    init_state=init_state,
    update=update,
    policy=policy,
    acts_ahead=True,
)


def train(args: Args) -> None:
    with frugalrl.open_run(args, ALGORITHM) as run:
        state = run.state(init_state)  # new, or from the checkpoint
        replay = run.store("replay", make_replay(args, run.spec))
        actors = run.actors(init_actor, collect, spread={"end_e": args.exploration_spread})

        while run.keep_going(state):  # logs, evaluates and saves when it is time to
            beta = linear_schedule(args.priority_beta, 1, args.total_timesteps, run.step)
            replay.add_steps(actors.collect(state.model))
            updates_due = times_due(args, run.new_steps, args.train_frequency)
            for batch in replay.batches(updates_due, beta=beta):
                if run.updates == 0:
                    state = state.replace(model=fit_pixel_statistics(args, state.model, replay))
                state, td_errors, metrics = update(args, state, batch)
                replay.defer_priorities(batch.indices, td_errors)
                run.log(metrics)
            if moves := times_due(args, run.new_steps, args.target_network_frequency):
                state = update_target(args, state, moves)
            run.log({"charts/epsilon": epsilon_at(args, run.step)}, average=False)


if __name__ == "__main__":
    frugalrl.main(Args, PRESETS, train, algorithm=ALGORITHM)
