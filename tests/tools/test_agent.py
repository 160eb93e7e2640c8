"""`frugalrl.load`: a trained policy in the user's own loop."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, contents, edited_copy, run_script, without_sample
from trained import SMALL, env_of, masks_of, play, run_of, short_run

import dqn_atari
import frugalrl
import ppo
from frugalrl import UsageError

RELEASE = ROOT / "tests/fixtures/release_1"


@pytest.mark.parametrize("case", ["dqn", "ppo"])
def test_each_row_of_a_batch_has_its_own_frames_and_memory(case):
    run = run_of(case)
    together, alone = frugalrl.load(run), frugalrl.load(run)
    envs = [env_of(case) for _ in range(2)]
    space = gym.vector.utils.batch_space(envs[0].observation_space, 2)
    seen = [env.reset(seed=seed) for seed, env in enumerate(envs)]
    stacks = []
    for step in range(8):
        if step == 4:
            together.reset([False, True])
            alone.reset()
        obs, infos = zip(*seen, strict=True)
        batch = gym.vector.utils.concatenate(envs[0].observation_space, obs, space.sample())
        actions = together.act(batch, masks_of(*infos), sample=False)
        alone.act([obs[1]], masks_of(infos[1]), sample=False)
        if case == "dqn":
            np.testing.assert_array_equal(together.obs["camera"][1:], alone.obs["camera"])
            newest = together.obs["camera"][:, -1]
            stacks = [np.array([frame] * 3) for frame in newest] if step == 0 else stacks
            stacks = [np.array([*old[1:], new]) for old, new in zip(stacks, newest, strict=True)]
            stacks[1] = np.array([newest[1]] * 3) if step == 4 else stacks[1]
            np.testing.assert_array_equal(together.obs["camera"], stacks)
        else:
            np.testing.assert_allclose(together.carry[1:], alone.carry, atol=1e-6)
            assert np.abs(alone.carry).max() > 0.01
        seen = [env.step(action)[::4] for env, action in zip(envs, actions, strict=True)]
    with pytest.raises(UsageError, match=r"remembers 2 episodes.*agent\.reset"):
        together.act([obs[0]], masks_of(infos[0]))


def test_a_bad_batch_is_refused_with_its_cause():
    agent = frugalrl.load(run_of("dqn"))
    obs, info = env_of("dqn").reset(seed=0)
    masks = masks_of(info)
    for message, arguments in {
        r"\(64, 64, 3\), not \(batch, 64, 64, 3\) or \(batch, 3, 16, 16, 3\).*\[obs\]": (
            obs,
            masks,
        ),
        "lack flip": ([{"camera": obs["camera"]}], masks),
        "camera holds 0.5, but the run's was of uint8": (
            [obs | {"camera": obs["camera"] * 0 + 0.5}],
            masks,
        ),
        "pass them as masks": ([obs],),
        "6 zeros and ones": ([obs], masks[0]),
        r"differ in length: \[1, 2\]": ([obs], masks * 2),
    }.items():
        with pytest.raises(UsageError, match=message):
            agent.act(*arguments)
    (action,) = agent.act([obs], masks, sample=False)
    assert agent.model.q_values(agent.obs).argmax() == action
    assert agent.act(agent.obs, masks, sample=False) == [action]  # frames that are stacked already
    with pytest.raises(UsageError, match="a boolean for each"):
        agent.reset([0])
    with pytest.raises(UsageError, match="nowhere: not a run's folder"):
        frugalrl.load("nowhere")


def test_a_run_is_loaded_with_the_code_that_trained_it(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("habit.py").write_text("ACTION = 1")
    of_policy = 'or in a loaded agent."""\n'
    edit = of_policy, f"{of_policy}    return HABIT(obs[:, 0] * 0)\n"
    habit = "def linear_schedule", "import habit\nHABIT = lambda x: x.astype(int) + habit.ACTION\n"
    script = edited_copy(ROOT / "dqn_atari.py", edit, (habit[0], habit[1] + habit[0]))
    flags = f"--env-id user_envs:Sign {SMALL[dqn_atari]} --total-timesteps 8 --eval-episodes 0"
    run_script(script, f"{flags} --run-dir run")
    Path("habit.py").write_text("ACTION = 0  # since")
    del sys.modules["habit"]
    monkeypatch.setitem(sys.modules, "habit", users := __import__("habit"))

    before, path, obs = contents("run"), sys.path.copy(), np.zeros((2, 3))
    assert frugalrl.load("run").act(obs).tolist() == [1, 1]
    assert (contents("run"), sys.path, sys.modules["habit"]) == (before, path, users)
    Path("run/mine.py").write_text("1 / 0")
    assert frugalrl.load("run", script=script).act(obs).tolist() == [0, 0]
    with pytest.raises(UsageError, match="which this script lacks"):
        frugalrl.load("run", script=ppo.__file__)
    del sys.modules["habit"]


@pytest.mark.parametrize("name", json.loads((RELEASE / "commands.json").read_text()))
def test_a_run_of_the_first_release_is_loaded_by_todays_script(name):
    (run,) = (RELEASE / "runs").glob(f"{name}__*")
    run = shutil.copytree(run, "run")
    env = gym.make(json.loads(Path("run/config.json").read_text())["settings"]["env_id"])
    own = frugalrl.load(run, trust_code=True)
    todays = frugalrl.load(run, script=ROOT / f"{name}.py", trust_code=True)
    np.testing.assert_allclose(play(own, env, 20), play(todays, env, 20), atol=1e-5)


def test_a_policy_that_takes_no_sample_argument_is_not_asked_to_be_greedy():
    plain = frugalrl.load(run_of("dqn"), script=without_sample(dqn_atari.__file__))
    with pytest.raises(UsageError, match="no `sample` argument"):
        play(plain, env_of("dqn"), 1, sample=False)


def test_a_run_on_envpool_acts_in_gymnasium():
    agent = frugalrl.load(short_run(ppo, "CartPole-v1", "--mlp-sizes"), seed=3)
    assert set(play(agent, gym.make("CartPole-v1"), 30)) == {0, 1}
