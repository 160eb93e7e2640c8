"""What holds for every script, shown on one short run of each."""

import dataclasses
from functools import partial

import jax
import jax.extend
import numpy as np
import onnxruntime
import pytest
import user_envs
from helpers import evaluate, parse, stopped_at
from trained import (
    CASES,
    env_of,
    first_run,
    masks_of,
    play,
    run_main,
    run_of,
    saved_state,
    train_case,
)
from watching import first_state

import frugalrl
import ppo
from frugalrl.agent import Agent
from frugalrl.algorithm import Policy, build_envs
from frugalrl.envs.base import hashed_seeds
from frugalrl.evaluate import AFTERWARDS, load_trained

# The scope keeps the tests of a case together, so that one process runs them all.
each_case = pytest.mark.parametrize("case", CASES, scope="module")

BATCH = ["obs", "actions", "rewards", "discounts", "next_obs", "weights"]
ROLLOUT = ["obs", "actions", "rewards", "next_obs", "terminated", "starts", "progress"]
SEQUENCES = ["obs", "actions", "rewards", "mask", "terminated", "progress"]
ACTING = ["obs", "carry", "starts", "noise"]
# A3C moves its statistics twice: for the reward scale of a worker's gradient, and in the update.
STATISTICS = [*["a vector"] * 3, "rewards", "obs for the statistics", "rewards"]
OBSERVATIONS = {"obs", "next_obs", "last obs", "obs for the statistics"}  # an array for each part
# What each step of the environments sends to the device, and what each call of the update sends.
SENT = {
    "dqn": (["obs", "epsilon", "step"], BATCH),
    # It acts once more at the end of a rollout, for the last value.
    "ppo": (ACTING, [*ACTING, *ppo.Transition._fields, "progress"]),
    "a3c": (["obs"], ["last obs", "obs", "actions", "returns", "weights", *STATISTICS]),
    "ppo_continuous": (["obs", "noise"], ROLLOUT),
    "ddpg": (["obs"], BATCH),
    "td3": (["obs"], BATCH),
    "sac": (["obs", "noise"], BATCH),
    "sbeed": (["obs", "noise"], SEQUENCES),
    "rainbow": (["obs", "epsilon", "step"], BATCH),
    "td7": (["obs"], BATCH),
}


def update_of(case):
    """The script's update, its args, and the shapes of its other arguments."""
    seen, _ = first_run(case)
    update = CASES[case][0].ALGORITHM.update
    return update, *seen.shapes[update]


def spec_of(case):
    _, args, _ = update_of(case)
    with build_envs(CASES[case][0].make_envs, args, 1, 0) as envs:
        return envs.describe()


@each_case
def test_a_warm_loop_compiles_nothing(case):
    seen, _ = first_run(case)
    assert seen.early_compilations
    assert seen.late_compilations == []


@each_case
def test_a_warm_loop_sends_the_device_only_its_new_data(case):
    seen, _ = first_run(case)
    parts = len(jax.tree.leaves(spec_of(case).obs))
    each_step, each_call = (
        sum(parts if name in OBSERVATIONS else 1 for name in names) for names in SENT[case]
    )
    intended = seen.steps // 8 * each_step + seen.calls * each_call
    intended += 3 * (case == "dqn")  # tau, at each move of the target
    assert seen.calls > 0
    assert seen.transfers == intended


@each_case
def test_an_image_or_a_grid_is_convolved_and_the_kernel_learns(case):
    seen, _ = first_run(case)
    last = saved_state(run_of(case))
    kernels = [name for name in last if name.startswith("model/") and "Conv_0/kernel" in name]
    assert kernels
    for name in kernels:
        assert not np.array_equal(seen.first_state[name], last[name]), name


@each_case
def test_the_update_can_be_mapped_over_seeds_and_scanned(case):
    """On the program that the run has traced, as flat lists. Compiling it would take long."""
    update, args, (state, *rest) = update_of(case)
    program = jax.extend.core.jaxpr_as_fun(update.jitted.trace(args, state, *rest).jaxpr)

    def twice(state, rest):
        def once(state, _):
            return list(program(*state, *rest)[: len(state)]), None

        return jax.lax.scan(once, state, length=2)[0]

    def for_three_seeds(tree):
        return [jax.ShapeDtypeStruct((3, *x.shape), x.dtype) for x in jax.tree.leaves(tree)]

    after = jax.eval_shape(jax.vmap(twice), for_three_seeds(state), for_three_seeds(rest))
    assert [x.shape for x in after] == [x.shape for x in for_three_seeds(state)]


def primitives_of(program):
    names = {equation.primitive.name for equation in program.eqns}
    return names.union(*map(primitives_of, jax.extend.core.subjaxprs(program)))


def lowered_for_cuda(case, args, state):
    """The text of each update, and then of the policy. None of them may wait for the host."""
    seen, _ = first_run(case)
    programs = [
        (partial(update.jitted.__wrapped__, args), (state, *rest))
        for update, (_, (_, *rest)) in seen.shapes.items()
    ]
    policy, obs = Policy(CASES[case][0].ALGORITHM, args), spec_of(case).first_obs
    programs.append((policy.act, (state.model, obs, jax.random.key(0), policy.init_carry(1))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        traces = [jax.jit(function).trace(*given) for function, given in programs]
    # At either of these a GPU would wait for the host. A scan's length is known beforehand.
    assert not any({"cond", "while"} & primitives_of(trace.jaxpr.jaxpr) for trace in traces)
    modules = [trace.lower(lowering_platforms=("cuda",)).as_text() for trace in traces]
    assert not any("callback" in module for module in modules)
    return modules


@each_case
def test_updates_and_policies_lower_for_cuda_with_no_call_to_the_host(case):
    _, args, (state, *_) = update_of(case)
    assert not any("bf16" in module for module in lowered_for_cuda(case, args, state))


@pytest.mark.parametrize("name", ["dqn", "a3c"])
def test_they_do_so_in_bfloat16_too(name):
    _, args, _ = update_of(name)
    args, spec = dataclasses.replace(args, bfloat16=True), spec_of(name)
    state = jax.eval_shape(lambda: CASES[name][0].init_state(args, spec))
    gradients, *_, policy = lowered_for_cuda(name, args, state)
    assert "bf16" in gradients
    assert "bf16" in policy


@each_case
def test_init_from_takes_weights_and_normalisers_and_the_rest_starts_anew(case, capsys):
    source, untrained = saved_state(run_of(case)), first_run(case)[0].first_state
    with first_state() as first, stopped_at(8):
        train_case(case, "--init-from run/", "new")
    assert "did not fit" not in capsys.readouterr().out
    learned = [name for name in first if "params" in name and "opt_state" not in name]
    for name in learned + [name for name in first if name.startswith("model/")]:
        np.testing.assert_array_equal(first[name], source[name], name)
    assert any(not np.array_equal(untrained[name], source[name]) for name in learned)
    for name in first:
        if "opt_state" in name or name == "updates":
            np.testing.assert_array_equal(first[name], untrained[name], name)


@each_case
def test_an_agent_acts_as_the_evaluation_does_or_greedily_or_by_sampling(case, monkeypatch):
    run_of(case)
    script, name, _ = CASES[case]
    kind, evaluated = getattr(user_envs, name), []
    with monkeypatch.context() as patch:
        pay = kind.pay
        patch.setattr(kind, "pay", lambda env, action: evaluated.append(action) or pay(env, action))
        patch.setattr("frugalrl.evaluate.MAX_ENVS", 1)
        evaluate("--evaluate run --eval-episodes 3", script)

    agent, env, (seed,) = frugalrl.load("run"), env_of(case), hashed_seeds((1, AFTERWARDS), 1)
    np.testing.assert_array_equal(play(agent, env, 30, seed), evaluated)
    assert len(np.unique(evaluated)) > 1
    greedy, drawn = ([play(agent, env, 30, sample=x) for _ in range(2)] for x in (False, True))
    np.testing.assert_array_equal(*greedy)
    assert not np.array_equal(*drawn)


def value_of(name, obs, info, agent):
    if name == "action_mask":
        return np.hstack(info[name])
    if name == "camera" and agent.obs[name].ndim == 5:
        return agent.obs[name][-1]  # the file takes frames that are resized and stacked
    for key in name.split(".") if name != "observation" else []:
        obs = obs[int(key) if key.isdecimal() else key]
    return obs


@each_case
def test_the_exported_file_acts_as_the_loaded_agent(case, capsys):
    run_of(case)
    script = CASES[case][0]
    run_main(script, "--evaluate run --export out/policy.onnx")
    assert "Wrote out/policy.onnx" in capsys.readouterr().out
    session = onnxruntime.InferenceSession("out/policy.onnx")
    # As `frugalrl.load` makes it, but of the script whose policy is compiled already.
    agent = Agent(load_trained(script.ALGORITHM, parse("--evaluate run", script)), seed=1)
    names = {each.name for each in session.get_inputs()}
    assert ("carry" in names) == (case == "ppo")
    memory = {"carry": np.full((3, 2, 8), 9, np.float32)} if case == "ppo" else {}

    env, all_actions = env_of(case), []
    obs, info = env.reset(seed=5)
    for step in range(25):
        (wanted,) = agent.act([obs], masks_of(info), sample=False)
        inputs = {
            name: np.array([value_of(name, obs, info, agent)] * 3)
            for name in names - {"carry", "episode_start"}
        }
        starts = {"episode_start": np.full(3, step % 10 == 0)} if memory else {}
        actions, *carries = session.run(None, inputs | memory | starts)
        assert (actions.dtype, actions.shape[1:]) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(actions, [wanted] * 3, atol=1e-4, rtol=0)
        if memory:
            (memory["carry"],) = carries
            np.testing.assert_allclose(memory["carry"][:1], agent.carry, atol=1e-4, rtol=0)
        all_actions.append(wanted)
        obs, _, is_over, _, info = env.step(wanted)
        if is_over:
            obs, info = env.reset()
            agent.reset()
    assert len(np.unique(all_actions, axis=0)) > 1
