"""PPO (Schulman et al. 2017) for discrete actions, with images, masks and recurrent policies.

    python ppo.py
    python ppo.py --env-id PongNoFrameskip-v4 --preset laptop

The recipe and the metrics are in docs/ppo.md, the environments in
docs/environments.md, and the results in docs/results.md.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

import frugalrl
from frugalrl import ArraySpec, Count, Envs, Fraction, NonNegative, Positive, Spec, UsageError


@dataclass(frozen=True, kw_only=True)
class Args(frugalrl.AlgorithmArgs):
    """Train PPO. Steps are agent steps, summed over the environments unless a flag says "each"."""

    env_id: str = "CartPole-v1"
    """the environment: an envpool or Gymnasium id, or module:Class for your own"""
    total_timesteps: Count = 500_000
    """steps to train for"""
    learning_rate: Positive = 2e-3
    """Adam's initial learning rate"""
    num_envs: Count = 16
    """environments that step together"""
    num_steps: Annotated[int, frugalrl.Range(1, 10**6, "from 1 to 1e6")] = 128
    """steps of each environment in a rollout"""
    anneal_lr: bool = True
    """anneal the learning rate linearly to 0 over the run"""
    gamma: Fraction = 0.995
    """the discount"""
    gae_lambda: Fraction = 0.95
    """lambda of generalised advantage estimation (GAE)"""
    num_minibatches: Count = 16
    """parts of a rollout, each for one gradient step; if recurrent, of whole environments"""
    update_epochs: Annotated[int, frugalrl.Range(1, 10**4, "from 1 to 10,000")] = 10
    """passes over the rollout"""
    norm_adv: bool = True
    """standardise the advantages of each minibatch"""
    clip_coef: Positive = 0.2
    """how far the ratio of probabilities may move from 1"""
    clip_vloss: bool = False
    """also clip the values to within clip-coef of the old ones"""
    ent_coef: NonNegative = 0.003
    """weight of the entropy bonus"""
    anneal_entropy: bool = False
    """anneal ent-coef to 0, with the square of the share of the run that is left"""
    vf_coef: NonNegative = 0.5
    """weight of the value loss, which is half the squared error"""
    max_grad_norm: NonNegative = 0.5
    """clip the gradient to this norm; 0 for no clipping"""

    # Self-imitation
    imitation_coef: NonNegative = 0.0
    """weight of self-imitation (SIL), which repeats actions that beat their value; 0 for none"""
    imitation_vf_coef: NonNegative = 0.02
    """weight of the value loss within that loss"""
    imitation_steps: frugalrl.Size = 2048
    """the last steps of each environment that are kept to imitate"""
    imitation_batch_size: frugalrl.Size = 128
    """kept steps that join each minibatch"""
    max_shift: Annotated[int, frugalrl.Range(0, 100, "from 0 to 100")] = 0
    """augmentation: shift half of the imitated images at random by up to this many pixels"""

    # Network
    conv_channels: tuple[frugalrl.Size, ...] = (32, 64, 64)
    """channels of each convolution of an image"""
    conv_kernels: tuple[frugalrl.Size, ...] = (8, 4, 3)
    """kernel size of each convolution"""
    conv_strides: tuple[frugalrl.Size, ...] = (4, 2, 1)
    """stride of each convolution"""
    hidden_sizes: tuple[frugalrl.Size, ...] = (512,)
    """dense layers after the convolutions, which the policy and the value share"""
    mlp_sizes: tuple[frugalrl.Size, ...] = (64, 64)
    """without images, the dense layers of the policy, and again of the value"""
    layer_norm: bool = True
    """layer normalisation in the dense layers after the convolutions"""
    recurrent: bool = False
    """make the networks recurrent, with a GRU after their dense layers"""
    memory_size: frugalrl.Size = 64
    """units of that GRU"""
    head: Literal["softmax", "mellowmax"] = "softmax"
    """how the policy's outputs become probabilities"""

    # Normalisation
    normalize_obs: Annotated[bool, frugalrl.Formerly(False)] = True
    """standardise vectors by their running mean and variance"""
    normalize_rewards: bool = True
    """divide rewards by the running standard deviation of their discounted sums"""
    reward_clip: Annotated[Positive | None, frugalrl.Formerly(10.0)] = None
    """clip normalised rewards to this, which undervalues a rare large one"""

    # Atari and images
    episodic_life: bool = True
    """on Atari, learn as if a lost life ended the episode"""
    clip_rewards: bool = False
    """clip rewards to their sign"""
    frame_size: tuple[Count, ...] | None = None
    """height and width to resize images to; by default 84 84 on Atari, and elsewhere their own"""
    frame_stack: Count | None = None
    """how many of the last images make an observation; by default 4 on Atari, and elsewhere 1"""
    normalize_pixels: bool = True
    """standardise each pixel by its running mean and variance"""

    on_atari: ClassVar[dict[str, Any]] = dict(  # the defaults that differ there
        total_timesteps=10_000_000,
        num_steps=64,
        gamma=0.99,
        num_minibatches=4,
        update_epochs=4,
        ent_coef=0.01,
        clip_rewards=True,
        normalize_rewards=False,
        clip_coef=0.1,
        learning_rate=2.5e-4,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.conv_channels) == len(self.conv_kernels) == len(self.conv_strides):
            raise UsageError("--conv-channels, --conv-kernels and --conv-strides differ in length")
        if self.imitation_coef and self.imitation_steps < self.num_steps:
            raise UsageError("--imitation-steps must hold a rollout, which has --num-steps")
        sequences = self.num_envs * self.num_steps // sequence_length(self)
        whole = "--num-envs" if self.recurrent else "--num-envs times --num-steps"
        frugalrl.require_divisor("--num-minibatches", self.num_minibatches, whole, sequences)


PRESETS: dict[str, dict[str, Any]] = {
    "cleanrl": dict(
        num_envs=4,
        layer_norm=False,
        normalize_obs=False,
        normalize_pixels=False,
        num_steps=128,
        gamma=0.99,
        num_minibatches=4,
        update_epochs=4,
        ent_coef=0.01,
        normalize_rewards=False,
        clip_vloss=True,
        learning_rate=2.5e-4,
        on_atari=dict(num_envs=8),
    ),
    "laptop": dict(
        total_timesteps=500_000,
        conv_channels=(16, 32),
        conv_kernels=(4, 3),
        conv_strides=(4, 2),
        hidden_sizes=(256,),
        num_steps=64,
        num_minibatches=4,
        update_epochs=10,
        gamma=0.999,
        gae_lambda=0.98,
        clip_coef=0.2,
        ent_coef=0.0,
        learning_rate=2e-3,
        on_atari=dict(
            frame_size=(42, 42),
            conv_kernels=(3, 4),
            conv_strides=(3, 2),
            hidden_sizes=(192,),
            num_steps=32,
            num_minibatches=8,
            update_epochs=3,
            gamma=0.98,
            gae_lambda=0.95,
            learning_rate=1e-3,
            imitation_coef=8.0,
            max_shift=1,
            ent_coef=0.06,  # large, because imitation makes a policy sure of itself
            anneal_entropy=True,  # or else random actions lose a few points to the end
        ),
    ),
    "gpu": dict(num_envs=128, num_steps=32, num_minibatches=4, update_epochs=4),
}
ILLEGAL_LOGIT = -1e9  # has probability 0, and unlike minus infinity leaves the entropy finite


def sequence_length(args: Args) -> int:
    """The steps that stay together in a minibatch."""
    return args.num_steps if args.recurrent else 1


def dense(size: int, gain: float = 2**0.5) -> nn.Dense:
    return nn.Dense(size, kernel_init=nn.initializers.orthogonal(gain))


def padding(x: jax.Array, kernel: int, stride: int) -> str:
    """VALID where the kernel's steps end at the edge, as at 84x84. Elsewhere it loses rows."""
    sides = np.array(x.shape[1:3])
    loses_rows = any((sides - kernel) % stride)
    return "SAME" if loses_rows or min(sides) < 2 * kernel else "VALID"


def conv(x: jax.Array, channels: int, kernel: int, stride: int) -> jax.Array:
    edges = padding(x, kernel, stride)
    init = nn.initializers.orthogonal(2**0.5)
    return nn.relu(frugalrl.Conv(channels, (kernel, kernel), stride, edges, kernel_init=init)(x))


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


class Memory(nn.Module):
    """The recurrent layer: a GRU along the second axis, whose state is cleared at each start."""

    @partial(
        nn.scan, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1
    )
    @nn.compact
    def __call__(self, carry: jax.Array, x: jax.Array, starts: jax.Array) -> Any:
        carry = jnp.where(starts[:, None], 0, carry)
        return nn.GRUCell(carry.shape[1])(carry, x)


class ActorCritic(nn.Module):
    args: Args
    num_actions: int

    @nn.compact
    def __call__(
        self, inputs: frugalrl.Inputs, carry: jax.Array, starts: jax.Array
    ) -> tuple[Any, Any, Any]:
        """Logits, values and the new carry. The rows are one sequence after another."""
        args = self.args
        features = [inputs.vector]
        features += [nn.Embed(count, 16)(ids) for ids, count in inputs.categories]
        for x in inputs.pictures:
            for layer in zip(args.conv_channels, args.conv_kernels, args.conv_strides, strict=True):
                x = conv(x, *layer)
            features.append(x.reshape(len(x), -1))
        for x in inputs.grids:  # each cell counts, so there is no stride
            features.append(conv(x, channels=16, kernel=1, stride=1).reshape(len(x), -1))
        x = jnp.concatenate(features, axis=1)

        if inputs.pictures:
            for size in args.hidden_sizes:
                x = dense(size)(x)
                x = nn.relu(nn.LayerNorm()(x) if args.layer_norm else x)
        towers = [x, x]  # the policy's and the value's
        for size in () if inputs.pictures else args.mlp_sizes:
            towers = [nn.tanh(dense(size)(x)) for x in towers]

        if args.recurrent:
            starts = starts.reshape(len(carry), -1)  # [sequences, steps]
            carries = []
            for index, x in enumerate(towers):
                last, hidden = Memory()(carry[:, index], x.reshape(*starts.shape, -1), starts)
                towers[index] = jnp.concatenate([x, hidden.reshape(len(x), -1)], axis=1)
                carries.append(last)
            carry = jnp.stack(carries, axis=1)
        logits = dense(self.num_actions, gain=0.01)(towers[0])
        values = dense(1, gain=1.0)(towers[1])[:, 0]
        return logits, values, carry


def init_carry(args: Args, num_envs: int) -> np.ndarray:
    """The recurrent states of the policy and of the value. Without --recurrent they are empty."""
    return np.zeros((num_envs, 2, args.memory_size if args.recurrent else 0), np.float32)


def mellowmax_beta(q: jax.Array, is_legal: jax.Array) -> jax.Array:
    """The beta at which softmax(beta q) expects mellowmax(q) (Asadi and Littman 2017)."""
    total = partial(jnp.sum, axis=-1, keepdims=True, where=is_legal)
    mellowmax = nn.logsumexp(q, axis=-1, keepdims=True, where=is_legal) - jnp.log(total(is_legal))
    advantages = q - mellowmax

    def bisect(halvings: int, beta: jax.Array) -> jax.Array:  # the root is from 0 to 1
        excess = total(jnp.exp(beta * advantages) * advantages)
        return beta - jnp.sign(excess) * 0.25 / 2**halvings

    return jax.lax.fori_loop(0, 20, bisect, jnp.full_like(mellowmax, 0.5))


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


class PixelStatistics(struct.PyTreeNode):
    """The same for each pixel. The mean and the variance are like a batch of one observation."""

    mean: Any
    var: Any
    count: jax.Array

    def including(self, obs: Any) -> "PixelStatistics":
        def moved(mean: jax.Array, var: jax.Array, rows: jax.Array) -> RunningMeanStd:
            return RunningMeanStd(mean[0], var[0], self.count).including(to_float(rows))

        each = jax.tree.map(moved, self.mean, self.var, obs)
        return PixelStatistics(
            mean=jax.tree.map(lambda _, stats: stats.mean[None], obs, each),
            var=jax.tree.map(lambda _, stats: stats.var[None], obs, each),
            count=self.count + len(jax.tree.leaves(obs)[0]),
        )


def to_float(obs: Any) -> Any:
    return obs.astype(np.float32) * np.float32(1 / 255 if obs.dtype == np.uint8 else 1)


def standardize(image: Any, mean: jax.Array, var: jax.Array) -> jax.Array:
    scale = jax.lax.rsqrt(jnp.maximum(var, 0.05**2))  # some pixels never change
    return jnp.clip((to_float(image) - mean) * scale, -5, 5)


class Model(struct.PyTreeNode):
    """All that acting needs. This is what gets saved."""

    network: ActorCritic = struct.field(pytree_node=False)
    layout: frugalrl.Layout = struct.field(pytree_node=False)  # of an observation
    choices: tuple[int, ...] = struct.field(pytree_node=False)  # MultiDiscrete's nvec, or (n,)
    params: Any
    pixels: PixelStatistics
    obs_moments: RunningMeanStd | None  # of the observations' vectors

    def inputs(self, obs: Any, shift_key: jax.Array | None = None) -> frugalrl.Inputs:
        if self.network.args.normalize_pixels:
            obs = self.layout.map_pictures(standardize, obs, self.pixels.mean, self.pixels.var)
        inputs = self.layout.inputs(obs)
        if shift_key is not None:
            max_shift = self.network.args.max_shift
            pictures = [shift_at_random(shift_key, x, max_shift) for x in inputs.pictures]
            inputs = inputs._replace(pictures=pictures)
        if self.obs_moments is None:
            return inputs
        return inputs._replace(vector=self.obs_moments.standardize(inputs.vector))

    def outputs(self, obs: Any, carry: Any, starts: Any, shift_key: Any = None) -> tuple[Any, ...]:
        """Log-probabilities as [rows, choices, options], values, and the new carry."""
        args, layout = self.network.args, self.layout
        outputs = self.network.apply(self.params, self.inputs(obs, shift_key), carry, starts)
        logits, values, carry = map(jnp.asarray, outputs)

        # The logits are flat. Give each choice a row of options, and pad the short ones.
        exists = np.arange(max(self.choices))[None] < np.array(self.choices)[:, None]
        columns = exists.cumsum().reshape(exists.shape) - 1
        is_legal = jnp.broadcast_to(layout.mask(obs), logits.shape)[:, columns] & exists[None]
        logits = logits[:, columns]
        if args.head == "mellowmax":
            logits *= mellowmax_beta(jax.lax.stop_gradient(logits), is_legal)
        return nn.log_softmax(jnp.where(is_legal, logits, ILLEGAL_LOGIT)), values, carry


class State(struct.PyTreeNode):
    model: Model
    opt_state: optax.OptState
    return_moments: RunningMeanStd  # the running mean and variance of running_returns
    running_returns: jax.Array  # [envs], discounted sums of each episode's rewards so far
    key: jax.Array
    history: "History | None" = None  # without self-imitation


class Transition(NamedTuple):
    """Each is [envs, ...] when it is collected, and [steps, envs, ...] in a rollout."""

    obs: Any
    starts: Any  # whether obs is the first of an episode
    carry: Any  # the recurrent state from before obs
    actions: Any  # one for each choice
    log_probs: Any
    values: Any
    rewards: Any
    end_values: Any  # of the next observation, where the episode or the rollout ends here


class Samples(NamedTuple):
    steps: Transition  # [rows, ...]
    advantages: jax.Array
    returns: jax.Array


class History(NamedTuple):
    """A ring buffer of past rollouts, for self-imitation."""

    steps: Transition  # [imitation_steps, envs, ...], with scaled rewards
    oldest: jax.Array  # the row that is overwritten next


def make_optimizer(args: Args, learning_rate: Any) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(args.max_grad_norm) if args.max_grad_norm else optax.identity()
    return optax.chain(clip, optax.adam(learning_rate, eps=1e-5))


def empty_history(args: Args, spec: Spec) -> History:
    """Each row is an episode with no reward and no value, which nothing imitates."""
    size = (args.imitation_steps, args.num_envs)
    shapes = make_rollout(args, spec).example_batch()
    steps = jax.tree.map(lambda x: jnp.zeros(size + x.shape[2:], x.dtype), shapes)
    return History(steps._replace(starts=jnp.ones(size, bool)), oldest=jnp.zeros((), int))


def init_state(args: Args, spec: Spec) -> State:
    key, init_key = jax.random.split(jax.random.key(args.seed))
    network = ActorCritic(args, spec.num_actions)
    inputs = spec.layout.inputs(spec.first_obs)
    params = network.init(init_key, inputs, init_carry(args, 1), jnp.ones(1, bool))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), spec.first_obs)
    model = Model(
        network=network,
        layout=spec.layout,
        choices=spec.choices,
        params=params,
        pixels=PixelStatistics(mean=zeros, var=zeros, count=jnp.zeros(())),
        obs_moments=RunningMeanStd.empty(inputs.vector.shape[1:]) if args.normalize_obs else None,
    )
    return State(
        model=model,
        opt_state=make_optimizer(args, 0).init(params),
        return_moments=RunningMeanStd.empty((1,)),
        running_returns=jnp.zeros(args.num_envs),
        key=key,
        history=empty_history(args, spec) if args.imitation_coef else None,
    )


def update_statistics(model: Model, obs: Any) -> Model:
    if model.obs_moments is not None:
        vectors = model.layout.inputs(obs).vector
        model = model.replace(obs_moments=model.obs_moments.including(vectors))
    return model.replace(pixels=model.pixels.including(obs))


def scale_rewards(args: Args, state: State, rollout: Transition) -> tuple[State, jax.Array]:
    def add(returns: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rewards, starts = step
        returns = jnp.where(starts, 0, args.gamma * returns) + rewards
        return returns, returns

    rewards = jnp.sign(rollout.rewards) if args.clip_rewards else rollout.rewards
    if not args.normalize_rewards:
        return state, rewards
    running_returns, returns = jax.lax.scan(add, state.running_returns, (rewards, rollout.starts))
    stats = state.return_moments.including(returns.reshape(-1, 1))
    with jax.debug_nans(False):  # --debug need not stop at a 0 / 0 that is left out
        rewards = jnp.where(stats.var[0] > 0, rewards / jnp.sqrt(stats.var[0]), 0)
    if args.reward_clip:
        rewards = rewards.clip(-args.reward_clip, args.reward_clip)
    return state.replace(return_moments=stats, running_returns=running_returns), rewards


def gae(args: Args, rollout: Transition, rewards: jax.Array) -> jax.Array:
    """Generalised advantage estimates, [steps, envs]."""

    def add(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        td_errors, ends = step
        advantages = td_errors + args.gamma * args.gae_lambda * jnp.where(ends, 0, later)
        return advantages, advantages

    ends = jnp.roll(rollout.starts, -1, axis=0).at[-1].set(True)
    next_values = jnp.where(ends, rollout.end_values, jnp.roll(rollout.values, -1, axis=0))
    td_errors = rewards + args.gamma * next_values - rollout.values
    _, advantages = jax.lax.scan(add, jnp.zeros_like(td_errors[0]), (td_errors, ends), reverse=True)
    return advantages


def make_samples(steps: Transition, advantages: jax.Array) -> Samples:
    """Row t * envs + e is step t of environment e."""
    samples = Samples(steps, advantages, returns=advantages + steps.values)
    return jax.tree.map(lambda x: x.reshape(advantages.size, *x.shape[2:]), samples)


def remember(args: Args, history: History, rollout: Transition) -> tuple[History, Samples]:
    """The new history, and its steps with their Monte Carlo returns."""
    rows = (history.oldest + jnp.arange(args.num_steps)) % args.imitation_steps
    steps = jax.tree.map(lambda old, new: old.at[rows].set(new), history.steps, rollout)
    oldest = (history.oldest + args.num_steps) % args.imitation_steps
    in_order = jax.tree.map(lambda x: jnp.roll(x, -oldest, axis=0), steps)
    advantages = gae(replace(args, gae_lambda=1.0), in_order, in_order.rewards)
    return History(steps, oldest), make_samples(steps, jnp.roll(advantages, oldest, axis=0))


def draw_to_imitate(args: Args, past: Samples, key: jax.Array) -> Samples:
    """In proportion to how far a step's return beat the value that it had then."""
    priorities = jnp.maximum(past.advantages, 0)
    rows = jax.random.choice(key, len(priorities), (args.imitation_batch_size,), p=priorities)
    return jax.tree.map(lambda x: x[rows], past)


def log_prob_of(actions: jax.Array, log_probs: jax.Array) -> jax.Array:
    """The choices are independent, so their log-probabilities add up."""
    return jnp.take_along_axis(log_probs, actions[..., None], axis=2).sum(axis=(1, 2))


def ppo_loss(params: Any, args: Args, model: Model, samples: Samples, progress: Any) -> Any:
    steps, advantages, clip = samples.steps, samples.advantages, args.clip_coef
    ent_coef = args.ent_coef * (1 - progress) ** 2 if args.anneal_entropy else args.ent_coef
    carry = steps.carry[:: sequence_length(args)]  # at the start of each sequence
    log_probs, values, _ = model.replace(params=params).outputs(steps.obs, carry, steps.starts)
    log_ratios = log_prob_of(steps.actions, log_probs) - steps.log_probs
    ratios = jnp.exp(log_ratios)
    if args.norm_adv and len(advantages) > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)
    clipped = jnp.clip(ratios, 1 - clip, 1 + clip)
    policy_loss = -jnp.minimum(ratios * advantages, clipped * advantages).mean()

    errors = (values - samples.returns) ** 2
    if args.clip_vloss:
        clipped_values = steps.values + jnp.clip(values - steps.values, -clip, clip)
        errors = jnp.maximum(errors, (clipped_values - samples.returns) ** 2)
    value_loss = errors.mean() / 2
    entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, axis=(1, 2)).mean()
    return policy_loss + args.vf_coef * value_loss - ent_coef * entropy, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/old_approx_kl": -log_ratios.mean(),
        "losses/approx_kl": jnp.mean(ratios - 1 - log_ratios),
        "losses/clipfrac": jnp.mean(ratios != clipped),
    }


def imitation_loss(params: Any, args: Args, model: Model, samples: Samples, key: Any) -> jax.Array:
    """Self-imitation (Oh et al. 2018). PPO alone takes one small step from a rare success."""
    steps = samples.steps
    model = model.replace(params=params)
    shift_key = key if args.max_shift else None
    log_probs, values, _ = model.outputs(steps.obs, steps.carry, steps.starts, shift_key)
    gains = jnp.maximum(samples.returns - values, 0)
    gains *= samples.advantages > 0  # others are drawn only if no step beat its value
    policy_loss = -jnp.mean(log_prob_of(steps.actions, log_probs) * jax.lax.stop_gradient(gains))
    value_loss = jnp.mean(gains**2) / 2
    return args.imitation_coef * (policy_loss + args.imitation_vf_coef * value_loss)


def learning_rate_at(args: Args, progress: Any) -> Any:
    return args.learning_rate * (1 - progress) if args.anneal_lr else args.learning_rate


@frugalrl.jit_update
def update(args: Args, state: State, rollout: Transition, progress: float) -> tuple[State, Any]:
    """Advantages, epochs and minibatches. `progress` goes from 0 to 1 over the run."""
    state, rewards = scale_rewards(args, state, rollout)
    rollout = rollout._replace(rewards=rewards)
    samples = make_samples(rollout, gae(args, rollout, rewards))
    if state.history is not None:
        history, past = remember(args, state.history, rollout)
        state = state.replace(history=history)
    rows_by_env = jnp.arange(rewards.size).reshape(rewards.shape).T
    sequences = rows_by_env.reshape(-1, sequence_length(args))
    optimizer = make_optimizer(args, learning_rate_at(args, progress))

    def gradient_step(state: State, rows: jax.Array) -> tuple[State, Any]:
        model = state.model
        minibatch = jax.tree.map(lambda x: x[rows], samples)
        grads_and_metrics = jax.grad(ppo_loss, has_aux=True)
        grads, metrics = grads_and_metrics(model.params, args, model, minibatch, progress)
        if state.history is not None:
            key, draw_key = jax.random.split(state.key)
            state = state.replace(key=key)
            imitated = draw_to_imitate(args, past, draw_key)
            shift_key = jax.random.fold_in(draw_key, 1)
            loss_and_grads = jax.value_and_grad(imitation_loss)
            loss, more = loss_and_grads(model.params, args, model, imitated, shift_key)
            grads = jax.tree.map(jnp.add, grads, more)
            metrics["losses/imitation_loss"] = loss
        frugalrl.log_norms("actor_critic", model.params, grads)
        updates, opt_state = optimizer.update(grads, state.opt_state)
        model = model.replace(params=optax.apply_updates(model.params, updates))
        return state.replace(model=model, opt_state=opt_state), metrics

    def epoch(state: State, _: None) -> tuple[State, Any]:
        key, order_key = jax.random.split(state.key)
        order = jax.random.permutation(order_key, sequences).reshape(args.num_minibatches, -1)
        return jax.lax.scan(gradient_step, state.replace(key=key), order)

    state, metrics = jax.lax.scan(epoch, state, length=args.update_epochs)
    metrics = jax.tree.map(jnp.mean, metrics)
    unexplained = samples.advantages.var() / jnp.maximum(samples.returns.var(), 1e-12)
    metrics["losses/explained_variance"] = 1 - unexplained
    # The observations' statistics move only now, so that the ratios above start at 1.
    return state.replace(model=update_statistics(state.model, samples.steps.obs)), metrics


@jax.jit
def act(model: Model, obs: Any, carry: Any, starts: Any, noise: Any) -> tuple[Any, ...]:
    """Actions, their log-probabilities, values and the new carry. Gumbel noise makes a sample."""
    log_probs, values, carry = model.outputs(obs, carry, starts)
    actions = jnp.argmax(log_probs + noise, axis=2)
    return actions, log_prob_of(actions, log_probs), values, carry


@partial(jax.jit, static_argnames=("args", "sample"))
def policy(args: Args, model: Model, obs: Any, key: Any, carry: Any, sample: bool = True) -> Any:
    """Actions in an evaluation, and the new carry. The library clears it at each start."""
    log_probs, _, carry = model.outputs(obs, carry, jnp.zeros(len(carry), bool))
    actions = jax.random.categorical(key, log_probs) if sample else log_probs.argmax(axis=-1)
    return actions, carry


@dataclass
class Actor:
    """What acting carries from step to step. All of it is in the checkpoints."""

    rng: np.random.Generator
    carry: np.ndarray


def init_actor(args: Args, envs: Envs) -> Actor:
    return Actor(rng=np.random.default_rng([args.seed, 1]), carry=init_carry(args, envs.num_envs))


def collect(args: Args, envs: Envs, model: Model, actor: Actor, step: int) -> Transition:
    starts, carry = envs.starts, actor.carry
    shape = (envs.num_envs, len(envs.choices), max(envs.choices))
    noise = actor.rng.gumbel(size=shape).astype(np.float32)
    outputs = act(model, envs.obs, carry, starts, noise)
    actions, log_probs, values, actor.carry = map(np.asarray, outputs)
    new = envs.step(actions)

    # Only a terminal state is worth 0. Where a resume cuts an episode off, its last value is used.
    next_values = values
    is_last = (step // envs.num_envs + 1) % args.num_steps == 0
    if is_last or new.truncated.any():
        next_values = act(model, new.next_obs, actor.carry, np.zeros_like(starts), noise)[2]
    return Transition(
        obs=new.obs,
        starts=starts,
        carry=carry,
        actions=actions,
        log_probs=log_probs,
        values=values,
        rewards=new.rewards,
        end_values=np.where(new.terminated, 0, next_values),
    )


def make_envs(args: Args, **options: Any) -> Envs:
    """For training, evaluation and videos alike. `options` are their number, seed and so on."""
    return frugalrl.make_envs(
        args.env_id,
        actions="choices",
        episodic_life=args.episodic_life,
        frame_size=args.frame_size,
        frame_stack=args.frame_stack,
        embed_states=args.embed_states,
        **options,
    )


def make_rollout(args: Args, spec: Spec) -> frugalrl.Rollout:
    number = ArraySpec(dtype=np.float32)
    columns = Transition(
        obs=spec.obs,
        starts=ArraySpec(dtype=bool),
        carry=ArraySpec(init_carry(args, 1).shape[1:]),
        actions=spec.action,
        log_probs=number,
        values=number,
        rewards=number,
        end_values=number,
    )
    return frugalrl.Rollout(columns, num_steps=args.num_steps, num_envs=args.num_envs)


ALGORITHM = frugalrl.Algorithm(
    make_envs=make_envs,
    make_store=make_rollout,
    init_state=init_state,
    update=update,
    policy=policy,
    init_carry=init_carry,
)


def train(args: Args) -> None:
    with frugalrl.open_run(args, ALGORITHM) as run:
        state = run.state(init_state)  # new, or from the checkpoint
        rollout = run.store("rollout", make_rollout(args, run.spec))
        actors = run.actors(init_actor, collect)

        while run.keep_going(state):  # logs, evaluates and saves when it is time to
            rollout.add_steps(actors.collect(state.model))
            for batch in rollout.batches():  # one, when it is full
                progress = run.updates * batch.rewards.size / args.total_timesteps
                state, metrics = update(args, state, batch, progress)
                run.log(metrics)
                run.log({"charts/learning_rate": learning_rate_at(args, progress)}, average=False)


if __name__ == "__main__":
    frugalrl.main(Args, PRESETS, train, algorithm=ALGORITHM)
