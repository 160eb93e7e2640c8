"""The defaults learn in any units and on every common space, and a critic learns the mean."""

import functools
import inspect
import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from helpers import column, evaluate, parse, run_main, spy_on_update, train
from test_dqn_maths import BATCH, STATES, TABLE, table_state
from trained import saved_state

import a3c_pseudocount as a3c
import ddpg
import dqn_atari as dqn
import frugalrl
import ppo
import ppo_compiled
import ppo_continuous
import rainbow_atari as rainbow
import sac
import sbeed
import td3
import td7
from frugalrl import ArraySpec, Spec, UsageError, serialize
from frugalrl.algorithm import Policy, build_envs, jitted_init

# Small and short. The flags of the loss, of clipping and of normalisation keep their defaults.
Q_LEARNING = (
    "--mlp-sizes 16 --batch-size 64 --learning-starts 200 --train-frequency 8 --n-step 1 "
    "--target-network-frequency 100 --exploration-steps 1500 --end-e 0.005 --buffer-size 1e4 "
    "--learning-rate 5e-3 --total-timesteps 3000"
)
OFF_POLICY = (
    "--batch-size 64 --learning-starts 200 --updates-per-step 0.5 --updates-per-call 4 "
    "--learning-rate 5e-3 --total-timesteps 2400"
)
SMALL = {
    dqn: f"{Q_LEARNING} --anneal-steps 2800",
    rainbow: f"{Q_LEARNING} --hidden-size 16 --num-quantiles 4",
    ppo: (
        "--mlp-sizes 16 --num-steps 16 --num-minibatches 2 --update-epochs 4 --learning-rate 1e-2 "
        "--total-timesteps 5120"
    ),
    a3c: (
        "--hidden-sizes 16 --num-workers 1 --num-steps 5 --learning-rate 5e-3 "
        "--total-timesteps 8000"
    ),
    ppo_continuous: (
        "--hidden-sizes 16 --batch-size 128 --update-epochs 4 --learning-rate 5e-3 "
        "--exploration-steps 2000 "
        "--total-timesteps 8000"
    ),
    **dict.fromkeys([ddpg, td3, sac], f"{OFF_POLICY} --hidden-sizes 32"),
    td7: f"{OFF_POLICY} --width 16 --target-network-frequency 40",
    sbeed: f"{OFF_POLICY} --hidden-sizes 16 --n-step 2 --value-scale 2",
}
CONTINUOUS = [ppo_continuous, ddpg, td3, sac, td7]
# NoBounds asks for actions that are right to a hundredth of their range.
LARGER = "--gamma 0 --hidden-sizes 64 64 --learning-rate 1e-3"
PRECISE = {
    ppo_continuous: "--total-timesteps 12000 --gamma 0",
    td7: "--total-timesteps 5000 --gamma 0",
    sbeed: f"{LARGER} --n-step 1 --min-std 0.02 --total-timesteps 16000",
    **dict.fromkeys([ddpg, td3, sac], f"{LARGER} --total-timesteps 8000"),
}
PRICES = dict(shift=30_000, stretch=100, prize=1e-4)


def each(*scripts, slow=()):
    """`slow` may name the others again."""
    later = [pytest.param(x, marks=pytest.mark.slow) for x in slow if x not in scripts]
    return pytest.mark.parametrize("script", [*scripts, *later], ids=lambda x: x.__name__)


def flags_for(script, env, more="", **kwargs):
    if env == "SignInUnits":
        kwargs["continuous"] = script in CONTINUOUS
    given = " ".join(f"{name}={value}".replace(" ", "") for name, value in kwargs.items())
    flags = f"--env-id user_envs:{env} --num-envs 8 --gamma 0.5 {SMALL[script]} --eval-episodes 40"
    return f"{flags} --env-kwargs {given} {more}"


def score(run):
    return column(run, "eval/episodic_return")[-1]


# The first updates are the same in any units

PROBES = np.random.default_rng(0).uniform(-1, 1, (64, 3))


@functools.cache
def untrained(script, more=""):
    args = parse(flags_for(script, "SignInUnits", more), script)
    with build_envs(script.make_envs, args, 1, 0) as envs:
        return jitted_init(script.init_state, args, envs.describe())()


def after_three_calls(script, more="", progress=0.0, **units):
    """The args, and the state that the script's own acting, store and update lead to."""
    args, state = (
        parse(flags_for(script, "SignInUnits", more, **units), script),
        untrained(script, more),
    )
    with build_envs(script.make_envs, args, 8, 0) as envs:
        if script is a3c:
            worker = a3c.init_worker(args, envs, 0)
            for _ in range(3):
                state = a3c.update(args, state, *a3c.work(args, envs, state, worker)[:3])
            return args, state

        store = script.ALGORITHM.make_store(args, envs.describe())
        actor, is_on_policy = script.init_actor(args, envs), script in (ppo, ppo_continuous)
        rest = [progress] * (is_on_policy or script is sbeed)
        for _ in range(3):
            for _ in range(16 if is_on_policy else 4):
                store.add_steps(script.collect(args, envs, state.model, actor, 0))
            (batch,) = store.batches() if is_on_policy else store.batches(args.updates_per_call)
            state, *_ = script.update(args, state, batch, *rest)
    return args, state


def weights_of(state):
    named = serialize.named_arrays(state)
    return np.hstack([np.ravel(x) for name, x in named if "params" in name and "opt_" not in name])


def outcome(script, more="", shift=0.0, stretch=1.0, prize=1.0):
    """How far each weight has moved, and the actions in the same states."""
    args, state = after_three_calls(script, more, shift=shift, stretch=stretch, prize=prize)
    model = state.using(state.params) if script is td7 else state.model
    policy, obs = Policy(script.ALGORITHM, args), np.float32(shift + stretch * PROBES)
    carry = policy.init_carry(len(obs))
    actions, _ = policy.act(model, obs, jax.random.key(0), carry, sample=False)
    return weights_of(state) - weights_of(untrained(script, more)), np.asarray(actions)


def distance(moves, plain_moves):
    """Over all weights, as Adam magnifies the rounding in a gradient that is nearly 0."""
    return np.linalg.norm(moves - plain_moves) / np.linalg.norm(plain_moves)


def some_units(count):
    """The extremes, then any. A shift of 300 stretches leaves a state four digits of float32."""
    yield dict(shift=[0, 1e6, -1e-6], stretch=[1e-6, 1e6, 1e-6], prize=1e-6)
    yield dict(shift=[-1e6, 3e-4, 3e4], stretch=[1e6, 1e-6, 100], prize=1e6)
    rng = np.random.default_rng(0)
    for _ in range(count):
        stretch, size = 10 ** rng.uniform(-6, 6, (2, 3))
        shift = rng.choice([-1, 1], 3) * np.minimum(size, 300 * stretch)
        yield dict(shift=shift.tolist(), stretch=stretch.tolist(), prize=10 ** rng.uniform(-6, 6))


@each(*SMALL)
def test_the_first_updates_are_the_same_in_any_units(script):
    plain_moves, plain_actions = outcome(script)
    assert np.ptp(plain_actions) > 0
    for units in some_units(6):
        moves, actions = outcome(script, **units)
        assert distance(moves, plain_moves) < 0.01, units
        np.testing.assert_allclose(actions, plain_actions, atol=1e-3, err_msg=str(units))


@pytest.mark.parametrize("units", [{"shift": 10}, {"prize": 1e-3}], ids=["shift", "prize"])
def test_without_normalisation_they_are_not(units):
    raw = "--no-normalize-obs --no-normalize-rewards"
    assert distance(outcome(dqn, raw, **units)[0], outcome(dqn, raw)[0]) > 0.3


# Whole runs. Chance scores 5 on Sign and ManyStates and 2.5 on Order, and the best play 10.


@each(ppo, dqn, sac, td7, slow=SMALL)
def test_learns_from_prices_and_tiny_prizes(script, capsys):
    run = train(flags_for(script, "SignInUnits", **PRICES), script=script)
    assert 9 < score(run) / PRICES["prize"] < 10.001  # the logs keep the task's units

    saved = dict(np.load(run / "best_model.npz"))
    assert saved["obs_moments/mean"] == pytest.approx([30_000] * 3, abs=15)
    assert saved["obs_moments/var"] == pytest.approx([100**2 / 3] * 3, rel=0.2)
    evaluate(f"--evaluate {run} --eval-episodes 40", script)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["mean"] > 9 * PRICES["prize"]
    if script is sac:
        assert_the_statistics_are_frozen_and_exported(run, script)


def assert_the_statistics_are_frozen_and_exported(run, script):
    agent, obs = frugalrl.load(run), np.float32(30_000 + 100 * PROBES)
    actions = agent.act(obs, sample=False)
    assert np.mean((actions[:, 0] > 0) == (PROBES[:, 0] > 0)) > 0.9
    agent.act(obs + 1e6, sample=False)
    np.testing.assert_array_equal(agent.act(obs, sample=False), actions)
    run_main(script, f"--evaluate {run} --export policy.onnx")
    (exported,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": obs})
    np.testing.assert_allclose(exported, actions, atol=1e-4)


@each(dqn, slow=[ppo, a3c, rainbow, sbeed])
def test_takes_a_gamble_that_is_worth_more_than_the_sure_prize(script):
    flags = flags_for(script, "Gamble")
    if script is rainbow:  # a rare prize needs the default quantiles, and the steps to fit them
        flags = "--env-id user_envs:Gamble --total-timesteps 25000"
    returns = column(train(flags, script=script), "charts/episodic_return")
    assert np.mean(np.not_equal(returns[-400:], 20)) > 0.9


@each(ppo_continuous, slow=[*CONTINUOUS, sbeed])
def test_learns_actions_with_no_bounds(script):
    """Bounds of a million look just the same to the script, so one run does for both."""
    for kwargs in [{}, {"limit": 1e6}]:
        flags = flags_for(script, "NoBounds", PRECISE[script], **kwargs)
        with build_envs(script.make_envs, parse(flags, script), 1, 0) as envs:
            assert envs.action_bounds.tolist() == [[-10], [10]]
    assert score(train(flags, script=script)) > -2


def test_ppo_continuous_learns_a_side_and_an_amount_together():
    flags = flags_for(ppo_continuous, "Order")
    assert score(train(flags, script=ppo_continuous)) > 8.5


@each(*(script for script in SMALL if script is not ppo_continuous))
def test_the_others_name_it(script):
    with pytest.raises(UsageError, match=r"ppo_continuous\.py takes these"):
        train(flags_for(script, "Order"), script=script)


@each(dqn, slow=SMALL)
def test_learns_many_states_through_an_embedding_and_stores_each_as_one_integer(
    script, monkeypatch
):
    stored = []
    if script is not a3c:  # whose update takes a gradient
        spy_on_update(monkeypatch, lambda batch, _: stored.append(batch), script)
    env = "AimInManyStates" if script in CONTINUOUS else "ManyStates"
    shorter = "--total-timesteps 1600" * (script is dqn)
    run = train(flags_for(script, env, shorter), script=script)
    assert score(run) > 9
    tables = [x.shape for name, x in saved_state(run).items() if name.endswith("/embedding")]
    assert set(tables) == {(20_000, 16)}
    for batch in stored[:1]:
        assert (batch.obs.dtype, batch.obs.ndim) == (np.int32, batch.rewards.ndim)


# The statistics


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--env-id Pendulum-v1", 1), ("--env-id Pusher-v4", 7**0.5), ("--obs-std 3", 3)],
)
def test_sac_gives_vectors_a_larger_standard_deviation_with_a_longer_action(flags, expected):
    args = parse(f"--hidden-sizes 2 {flags}", sac)
    with sac.make_envs(args, num_envs=1, seed=1) as envs:
        model = jax.jit(lambda: sac.init_state(args, envs.describe()))().model
        obs = np.float32([[10], [30]]) + np.zeros(envs.obs.shape, np.float32)
    vector = sac.update_statistics(model, obs, np.ones(2)).inputs(obs).vector
    assert vector[:, 0].tolist() == pytest.approx([-expected, expected])


def test_what_the_scripts_share_is_the_same_text():
    """Each of the others differs for a reason: a flag of its own, or no replay."""

    def versions(name, scripts):
        functions = (functools.reduce(getattr, name.split("."), script) for script in scripts)
        return len({inspect.getsource(function) for function in functions})

    off_policy = [dqn, rainbow, ddpg, td3, sac, td7]
    assert versions("RunningMeanStd.empty", [*SMALL, ppo_compiled]) == 1
    assert versions("RunningMeanStd.including", [*SMALL, ppo_compiled]) == 1
    assert versions("RunningMeanStd.standardize", [*off_policy, ppo, ppo_compiled, a3c]) == 1
    assert versions("Model.reward_unit.fget", [*off_policy, a3c, sbeed]) == 1
    assert versions("update_statistics", off_policy) == 1
    assert versions("hold_noise", [ddpg, td3, sac, td7]) == 1


def moments_of(*batches):
    moments = dqn.RunningMeanStd.empty((1,))
    for rows in batches:
        moments = moments.including(np.float32(rows)[:, None])
    return moments


@pytest.mark.parametrize("shift", [0, 1e6])
def test_batches_of_unlike_sizes_merge_and_a_shift_costs_no_digits(shift):
    """1, 3, 4, 6, 6 and 10 have the mean 5, and their squared distances from it add up to 48."""
    moments = moments_of(shift + np.array([1, 3]), shift + np.array([4, 6, 6, 10]))
    assert (moments.mean.item(), moments.count) == (shift + 5, 6)
    assert moments.var.item() == pytest.approx(8)
    read = moments.standardize(np.float32(shift + np.array([[5], [9], [-900], [900]])))
    assert read.ravel().tolist() == pytest.approx([0, 2**0.5, -10, 10])


@pytest.mark.parametrize("constant", [0.1, 30_000.7, -1e-6])
def test_a_constant_has_no_variance_and_reads_as_0(constant):
    moments = moments_of([constant] * 7, [constant] * 3, [constant] * 7)
    assert moments.var.item() == 0
    assert moments.standardize(np.float32([[constant], [5]])).tolist() == [[0], [0]]


def model_of(script, flags):
    args = parse(f"--env-id CartPole-v1 {flags}", script)
    spec = Spec(ArraySpec((2,)), STATES[:1], ArraySpec((), np.int32), 2, None)
    shapes = jax.eval_shape(lambda: script.init_state(args, spec).model)
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


@each(dqn, a3c, sbeed)
def test_the_rewards_unit_is_1_before_any_and_then_changes_only_thirtyfold(script):
    model, units = model_of(script, ""), []
    for rewards in [[0, 0], [0.01, -0.07], [0.02, 0], [0.2, -1.4], [-7, 17], [0, 0]]:
        model = script.update_statistics(model, STATES, np.float32(rewards))
        units.append(float(model.reward_unit))
    assert units == pytest.approx([1, 0.05, 0.05, 0.05, 13, 13])


@pytest.mark.parametrize(
    ("script", "flags", "value_layer", "values"),
    [
        (dqn, "--mlp-sizes", "Dense_1", lambda model: model.q_values(STATES)),
        (rainbow, "--mlp-sizes", "NoisyDense_1", lambda model: model.q_values(STATES)),
        (a3c, "--hidden-sizes", "Dense_1", lambda model: model.outputs(STATES)[1]),
    ],
    ids=["dqn", "rainbow", "a3c"],
)
def test_a_models_values_are_in_the_units_of_the_task(script, flags, value_layer, values):
    model = model_of(script, flags).replace(reward_scale=np.float32(500))
    model.params["params"][value_layer]["bias"] += 3
    assert np.unique(jax.jit(values)(model)).tolist() == [1500]


def test_dqn_learns_from_errors_in_the_rewards_unit_and_logs_values_in_the_tasks():
    """The unit is 5, so Q is 5 and 10. The targets are 1 + 0.5 * 5 * 8, and 7."""
    args = parse(f"{TABLE} --env-id CartPole-v1 --no-double-q")
    batch = BATCH._replace(rewards=np.float32([1, 7]))
    _, errors, metrics = dqn.update(args, table_state(args), batch)
    assert errors.tolist() == pytest.approx([16 / 5, 3 / 5])
    loss = (3.2**2 + 0.5 * 0.6**2) / 2
    assert metrics == pytest.approx(
        {"losses/td_loss": loss, "losses/q_values": 7.5, "charts/reward_scale": 5}
    )


def test_td7s_kept_policy_keeps_its_own_statistics():
    _, state = after_three_calls(td7, shift=50.0, prize=3.0)
    assert (state.model.obs_moments.count, state.model.reward_scale) == (0, 0)
    acting = state.using(state.params)
    assert acting.obs_moments.count == 3 * 4 * 64
    assert acting.obs_moments.mean.tolist() == pytest.approx([50] * 3, abs=0.3)
    assert 1.5 < acting.reward_scale < 3


@pytest.mark.parametrize(
    ("script", "preset"),
    [*[(script, "cleanrl") for script in (dqn, ppo, ddpg, td3, sac)], (td7, "paper")],
)
def test_a_published_algorithms_preset_has_no_normalisation_and_no_held_noise(script, preset):
    args = parse(f"--env-id Pendulum-v1 --preset {preset}", script)
    assert not args.normalize_obs and not args.normalize_rewards
    assert script is ppo or args.max_hold == 1


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (ppo, dict(
            learning_rate=2.5e-4, num_envs=4, num_steps=128, gae_lambda=0.95, num_minibatches=4,
            update_epochs=4, norm_adv=True, clip_coef=0.2, clip_vloss=True, ent_coef=0.01,
            vf_coef=0.5, max_grad_norm=0.5, clip_rewards=False,
        )),
        # CleanRL's own wrappers normalise and clip here.
        (ppo_continuous, dict(
            learning_rate=3e-4, num_envs=1, gae_lambda=0.95, update_epochs=10, norm_adv=True,
            clip_coef=0.2, clip_vloss=True, ent_coef=0, vf_coef=0.5, max_grad_norm=0.5,
            final_lr_fraction=0, critic_activation="tanh", init_log_std=0, exploration_steps=0,
            normalize_obs=True, obs_epsilon=1e-8, obs_clip=10, normalize_rewards=True,
            reward_clip=10,
        )),
        *[(script, dict(
            learning_rate=3e-4, tau=0.005, batch_size=256, exploration_noise=0.1, n_step=1,
            learning_starts=25_000, policy_frequency=2, layer_norm=False,
        )) for script in (ddpg, td3)],
        (sac, dict(
            policy_lr=3e-4, q_lr=1e-3, tau=0.005, batch_size=256, learning_starts=5_000, n_step=1,
            autotune=True, layer_norm=False,
        )),
    ],
)  # fmt: skip
def test_the_cleanrl_presets_have_cleanrls_values(script, expected):
    args = parse("--preset cleanrl", script)
    assert {name: getattr(args, name) for name in expected} == expected
    assert args.gamma == 0.99


# A critic learns the mean


@pytest.mark.parametrize(("flags", "is_at_rest"), [("", True), ("--loss huber", False)])
def test_td7s_loss_is_at_rest_at_the_mean_under_its_priorities(flags, is_at_rest):
    """Nine rewards are 0 and one is 10. At a value of 1 their priorities are 1 and 9."""
    args = parse(f"--batch-size 1e4 --updates-per-call 1 {flags}", td7)
    spec = SimpleNamespace(obs=ArraySpec((1,)), action=ArraySpec((1,)))
    replay, zeros, rewards = td7.make_replay(args, spec), np.zeros((10, 1)), 10 * np.eye(10)[0]
    replay.add(zeros, zeros, rewards, zeros, [True] * 10, [False] * 10)
    replay.update_priorities(np.arange(10), np.abs(rewards - 1))
    (batch,) = replay.batches(1, beta=1.0)
    assert np.mean(batch.rewards > 0) == pytest.approx(9**0.4 / (9 + 9**0.4), abs=0.01)

    critics = SimpleNamespace(q_values=lambda value, obs, _: jnp.full((2, len(obs)), value))
    state = SimpleNamespace(params=None, using=lambda _: critics)
    slope, _ = jax.grad(td7.critic_loss, has_aux=True)(1.0, args, state, batch, batch.rewards)
    assert (abs(slope) < 0.1) == is_at_rest  # Huber's is 2 * (0.79 - 0.21)


@each(ppo, ppo_continuous)
@pytest.mark.parametrize(("flags", "largest"), [("", 400 / 399**0.5), ("--reward-clip 10", 10)])
def test_ppo_clips_a_rare_large_reward_only_if_told_to(script, flags, largest):
    """One reward in 400 is not 0. The deviation is then the root of 399, over 400, of it."""
    moments = script.RunningMeanStd.empty((1,) if script is ppo else ())
    state = script.State(None, None, moments, jnp.zeros(400), None)
    rollout = script.Transition(*[None] * len(script.Transition._fields))
    rollout = rollout._replace(rewards=7 * jnp.eye(1, 400), starts=jnp.ones((1, 400), bool))
    scale = jax.jit(script.scale_rewards, static_argnums=0)
    assert scale(parse(flags, script), state, rollout)[1].max() == pytest.approx(largest, rel=1e-4)


# Held noise


def shares_of_holds(hold, size, most):
    """Of each length up to `most`, for the first noise of each of many environments."""
    count = 20_000
    noise, steps_left = np.zeros((count, size)), np.zeros(count, int)
    actor = sac.Actor(np.random.default_rng(0), noise, steps_left)
    held = np.array([hold(actor, np.full_like(noise, step))[:, 0] for step in range(most + 2)])
    return np.bincount((held == 0).sum(axis=0), minlength=most + 1)[1:] / count


@pytest.mark.parametrize(
    ("script", "flags", "size", "most"),
    [
        (sac, "", 1, 32),
        (sac, "", 2, 1),
        (sac, "--max-hold 1", 1, 1),
        (sac, "--max-hold 4", 2, 4),
        (ppo_continuous, "", 1, 32),
    ],
)
def test_noise_is_held_for_k_steps_with_a_chance_like_1_over_k_squared(script, flags, size, most):
    hold = script.hold_noise
    hold = functools.partial(hold, parse(flags, sac)) if script is sac else hold
    shorter = 6 / np.pi**2 / np.arange(1, most) ** 2
    shares = [*shorter, 1 - shorter.sum()]
    assert shares_of_holds(hold, size, most) == pytest.approx(shares, abs=0.01)


def dqn_explores(flags, epsilon, last_action, steps_left, legal=(True, True)):
    """In many environments, where action 1 is the best. Returns the actions and the steps left."""
    count, args = 20_000, parse(f"{TABLE} {flags}")
    layout = frugalrl.Layout(
        ((("action_mask",), ArraySpec((2,), bool, kind="mask")), (("state",), ArraySpec((2,))))
    )
    obs = {"action_mask": np.tile(legal, (count, 1)), "state": STATES[[0] * count]}
    unused = dict.fromkeys(obs, 0.0)
    model = table_state(args).model.replace(layout=layout, pixel_mean=unused, pixel_scale=unused)
    last = np.full(count, last_action), np.full(count, steps_left)
    return map(np.asarray, dqn.explore_far(model, obs, jax.random.key(0), epsilon, 0, last))


@pytest.mark.parametrize(
    ("max_hold", "epsilon", "shares"),
    [
        (4, 1.0, [1 / 2, 1 / 6, 1 / 12, 1 / 4]),  # 1 / (k (k + 1)), and the rest at the cap
        (4, 0.5, [3 / 4, 1 / 4]),  # half are greedy, and the cap is halved
        (4, 0.1, [1]),
        (1, 1.0, [1]),
    ],
)
def test_dqn_holds_a_random_action_for_up_to_max_hold_times_epsilon(max_hold, epsilon, shares):
    _, steps_left = dqn_explores(f"--max-hold {max_hold}", epsilon, 0, 0)
    assert np.bincount(steps_left) / len(steps_left) == pytest.approx(shares, abs=0.01)


@pytest.mark.parametrize(("is_legal", "action", "left"), [(True, 0, 2), (False, 1, 0)])
def test_dqn_holds_an_action_only_while_it_is_legal(is_legal, action, left):
    actions, steps_left = dqn_explores("--max-hold 4", 0.0, 0, 3, legal=(is_legal, True))
    assert (set(actions), set(steps_left)) == ({action}, {left})


@pytest.mark.parametrize(
    ("flags", "prize", "holds"), [("", 0, 5), ("", 1e-6, 1), ("--max-hold 1", 0, 0)]
)
def test_dqn_holds_actions_only_while_all_rewards_are_alike(flags, prize, holds, monkeypatch):
    calls, explore_far = [], dqn.explore_far
    monkeypatch.setattr(dqn, "explore_far", lambda *a, **k: calls.append(a) or explore_far(*a, **k))
    args = parse(flags_for(dqn, "SignInUnits", flags, prize=prize), dqn)
    with build_envs(dqn.make_envs, args, 8, 0) as envs:
        actor = dqn.init_actor(args, envs)
        for _ in range(5):
            dqn.collect(args, envs, untrained(dqn).model, actor, 0)
    assert len(calls) == holds


def test_ppo_continuous_keeps_its_deviation_while_it_explores():
    """Here for a quarter of the run. By default only where the action is one number."""

    def log_std(progress):
        _, state = after_three_calls(ppo_continuous, progress=progress)
        return state.model.params["params"]["log_std"].item()

    assert log_std(0.24) == -0.5 != log_std(0.26)
    by_default = functools.partial(ppo_continuous.exploration_steps, ppo_continuous.Args())
    assert (by_default(action_size=1), by_default(action_size=2)) == (30_000, 0)
