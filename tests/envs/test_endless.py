"""Tasks whose episodes end late or never."""

import json
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import column, summary, train, train_until
from trained import SMALL, a3c, ddpg, dqn, ppo, ppo_continuous, rainbow, sac, sbeed, td3, td7

import frugalrl
from frugalrl.serialize import ObjectStore

TD7 = (
    "--width 16 --batch-size 32 --learning-starts 100 --learning-rate 3e-3 --eval-episodes 0 "
    "--total-timesteps 900"
)


class Endless(gym.Env):
    """Name the sign of the first number. An episode has `length` steps, or no end."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def __init__(self, continuous=False, length=None):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.x = 0, self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.x, {}

    def step(self, action):
        reward = float((np.ravel(action)[0] > 0) == (self.x[0] > 0))
        self.steps, self.x = self.steps + 1, self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.x, reward, self.steps == self.length, False, {}


def task(continuous=True, length=None):
    return f"--env-id test_endless:Endless --env-kwargs continuous={continuous} length={length}"


def share_right(run):
    agent = frugalrl.load(run)
    obs = np.random.default_rng(0).uniform(-1, 1, (100, 3)).astype(np.float32)
    return np.mean((agent.act(obs)[:, 0] > 0) == (obs[:, 0] > 0))


def test_td7_learns_in_one_long_episode_and_saves_what_it_learned():
    run = train(f"{task(length=800)} {TD7}", script=td7)
    assert summary(run)["updates"] == 700
    assert share_right(run) > 0.9


def test_with_no_end_td7_learns_and_resumes_exactly_while_it_waits_and_afterwards():
    flags = f"{task()} {TD7}"
    straight = train(flags, "straight", td7)
    assert summary(straight)["updates"] == 790
    assert share_right(straight) > 0.9

    for step in (150, 250):
        train_until(step, flags, script=td7)
    assert summary(train(flags, script=td7))["state_digest"] == summary(straight)["state_digest"]


def play(trials, length, score, **flags):
    """One episode in each environment. Returns the rounds in which the policy was kept."""
    args, kept = td7.Args(learning_starts=0, **flags), []
    count = args.num_envs * max(args.num_actors, 1)
    for step in range(1, length + 1):
        returns = [score] if step == length else []
        run = SimpleNamespace(new_steps=range(1, count + 1), new_returns=returns, updates=0)
        if td7.should_keep(args, trials, run):
            kept.append(step)
    return kept


@pytest.mark.parametrize("flags", [{}, {"num_envs": 4}, {"num_envs": 2, "num_actors": 3}])
def test_trials_pause_only_in_a_long_episode_and_do_not_judge_it(flags):
    trials = td7.Trials()
    assert play(trials, 1000, 5, **flags) == [1000]
    assert play(trials, 2000, 4, **flags) == []
    assert play(trials, 2003, 99, **flags) == [2001, 2002, 2003]
    assert play(trials, 1000, 3, **flags) == [1000]
    assert play(trials, 1000, 2, **flags) == []


def test_trials_that_were_saved_without_their_wait_go_on(tmp_path):
    saved = dict(episodes=2, worst=7, updates_earned=9e4, updates_due=0, record=5, are_long=True)
    fields = {name: ["plain", value] for name, value in saved.items()}
    description = json.dumps(["object", fields, "__main__", "Trials"])
    np.savez("trials.npz", **{".description": description})
    ObjectStore("trials", trials := td7.Trials()).load(tmp_path / "trials.npz")
    assert trials == td7.Trials(**saved)
    assert play(trials, 2001, 0) == [2001]
    assert trials.updates_due == 9e4 + 2001


@pytest.mark.parametrize(
    ("script", "flags", "metric"),
    [
        (a3c, "--self-imitation --trail-length 10", "charts/imitation_advantage"),
        (dqn, "--num-envs 4", "losses/td_loss"),
        (sbeed, "", "losses/objective"),
        (ppo, "", "losses/policy_loss"),
        pytest.param(rainbow, "", "losses/td_loss", marks=pytest.mark.slow),
        pytest.param(ppo_continuous, "", "losses/policy_loss", marks=pytest.mark.slow),
        pytest.param(ddpg, "--n-step 3", "losses/actor_loss", marks=pytest.mark.slow),
        pytest.param(td3, "", "losses/actor_loss", marks=pytest.mark.slow),
        pytest.param(sac, "", "losses/actor_loss", marks=pytest.mark.slow),
    ],
)
def test_no_other_script_waits_for_an_episodes_end(script, flags, metric):
    env = task(continuous=script in (ppo_continuous, ddpg, td3, sac))
    flags = f"{env} {SMALL[script]} {flags} --total-timesteps 320 --eval-episodes 0"
    assert any(column(train(flags, script=script), metric))
