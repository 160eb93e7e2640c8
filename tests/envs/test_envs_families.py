"""envpool's families."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import ENVIRONMENT
from made_to_order import play

from frugalrl import UsageError, make_envs
from frugalrl.envs.envpool import FAMILIES, all_ids


def kind_of_actions(env_id, actions):
    rng = np.random.default_rng(0)
    with make_envs(env_id, 2, 0, backend="envpool", actions=actions, structured=True) as envs:
        spec = envs.describe()
        for _ in range(10):
            spec.layout.inputs(envs.step(envs.random_actions(rng)).next_obs)
        kind = "choices" if actions == "choices" else "discrete" if spec.choices else "continuous"
        return kind if spec.layout.mask(envs.obs) is True else f"{kind}, masked"


def try_id(env_id):
    try:
        return "works", kind_of_actions(env_id, "either")
    except UsageError as error:
        if "combinations" in str(error):
            return "works", kind_of_actions(env_id, "choices")
        return "refused", str(error)


@pytest.mark.parametrize(
    ("env_id", "kind"),
    [
        ("LunarLander-v3", "discrete"),
        ("Taxi-v3", "discrete"),
        ("CheetahRun-v1", "continuous"),
        ("FetchSlide-v4", "continuous"),
        ("MetaWorld/Reach-v3", "continuous"),
        ("myoFingerPoseRandom-v0", "continuous"),
        ("PandaPickCube-v1", "continuous"),
        ("MiniGrid-Empty-8x8-v0", "discrete"),
        ("gfootball/academy_empty_goal-v1", "discrete"),
        ("HighwayFast-v0", "discrete"),
        ("Snake-v1", "discrete, masked"),
        ("Tetris-v0", "discrete, masked"),
        ("Connector-v2", "choices, masked"),
        ("Play2048-v1", "discrete, masked"),
        ("D1Basic-v1", "discrete"),
    ],
)
def test_a_task_of_each_family_works(env_id, kind):
    assert try_id(env_id) == ("works", kind)


def test_procgen_works_or_names_its_library():
    outcome, detail = try_id("CoinrunEasy-v0")
    assert outcome == "works" or (outcome == "refused" and "apt-get install libqt5" in detail)


@pytest.mark.parametrize("env_id", ["TicTacToe-v1", "IntersectionMultiAgent-v0", "Cig-v1"])
def test_games_for_two_are_refused(env_id):
    with pytest.raises(UsageError, match=r"is for \w+ players"):
        make_envs(env_id, 1, 0)


def test_tasks_that_lack_a_file_say_which():
    assert "cfg_path=FILE" in try_id("VizdoomCustom-v1")[1]
    outcome, detail = try_id("Sudoku-v0")  # envpool-assets 0.3.0 has no puzzles
    assert outcome == "works" or (outcome == "refused" and ".npy" in detail)


def test_every_id_looks_like_its_family():
    ids = all_ids()
    assert not [task for task in ids if not re.match(FAMILIES[ids[task]], task)]


def test_only_the_family_that_is_asked_for_is_loaded():
    program = (
        "import sys, frugalrl\n"
        "frugalrl.make_envs('MiniGrid-Empty-5x5-v0', 1, 0)\n"
        "print(*[name for name in sys.modules if name.endswith('.registration')])"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | ENVIRONMENT, text=True
    )
    assert re.findall(r"envpool\.(\S+)\.registration", said) == ["atari", "minigrid"]


@pytest.mark.parametrize(
    ("env_id", "keywords", "backend"),
    [
        ("FrozenLake-v1", {}, "gymnasium"),
        ("FrozenLake-v1", dict(backend="envpool"), "envpool"),
        ("CartPole-v1", {}, "envpool"),
        ("CartPole-v1", dict(backend="gymnasium"), "gymnasium"),
        ("CartPole-v1", dict(env_wrappers=("user_envs:doubled",)), "gymnasium"),
        ("Pong-v5", dict(backend="gymnasium"), "gymnasium"),
    ],
)
def test_who_runs_an_id_that_both_have(env_id, keywords, backend):
    with make_envs(env_id, 1, 0, **keywords) as envs, make_envs(env_id, 1, 0) as usual:
        assert envs.backend == backend
        assert play(envs, 2)[-1].next_obs.shape == usual.obs.shape
        assert (envs.time_limit, envs.action_space) == (usual.time_limit, usual.action_space)


def test_arguments_go_to_envpool_and_differences_are_said():
    words = ("full_action_space=true", "frame_skip=2")
    with make_envs("Pong-v5", 1, 0, env_kwargs=words) as envs:
        assert envs.num_actions == 18 and "frame skip 2" in envs.protocol
    with make_envs("Pendulum-v1", 1, 0, backend="envpool") as envs:
        assert "unlike Gymnasium's, it integrates the unclipped speed" in envs.protocol


def test_minigrid_is_a_grid_and_its_mission_is_left_out():
    with make_envs("MiniGrid-DoorKey-5x5-v0", 2, 0, structured=True, backend="envpool") as envs:
        images, (grid,), direction, _ = envs.describe().layout.inputs(envs.obs)
    assert not images and direction.shape == (2, 4) and (grid.sum(axis=-1) == 3).all()
    assert "mission is text, and is left out" in envs.protocol


def test_masks_follow_their_own_environment_through_resets():
    with make_envs("TSP-v1", 3, 0, structured=True) as envs:
        steps = play(envs, 45)
    for time, step in enumerate(steps):  # a city fewer at each step
        assert (step.obs["action_mask"].sum(axis=1) == 20 - time % 20).all()
    assert steps[19].next_obs["action_mask"].all()


@pytest.mark.parametrize("env_id", ["CliffWalking-v0", "Play2048-v1", "NChain-v0", "Snake-v1"])
def test_the_time_limit_holds_where_envpool_ignores_it(env_id):
    with make_envs(env_id, 2, 0, max_episode_steps=3, structured=True) as envs:
        lengths = [episode.length for step in play(envs, 9) for episode in step.episodes]
    assert len(lengths) >= 6 and max(lengths) == 3


@pytest.mark.parametrize("reward", ["", "Dense"])
@pytest.mark.parametrize(
    "task", ["FetchReach{}-v4", "FetchPush{}-v4", "HandReach{}-v3", "PointMaze_Open{}-v3"]
)
def test_our_goal_rewards_are_envpools(task, reward):
    rewards = []
    with make_envs(task.format(reward), 4, 0, actions="continuous", structured=True) as envs:
        compute_reward = envs.describe().goal_reward()
        for _ in range(50):
            actions = envs.random_actions(np.random.default_rng(len(rewards)))
            if task.startswith(("FetchReach", "PointMaze")):  # so that some goals are reached
                way = envs.obs["desired_goal"] - envs.obs["achieved_goal"]
                actions[:, : way.shape[1]] = 5 * way
            step = envs.step(actions)
            goals = step.next_obs["achieved_goal"], step.next_obs["desired_goal"]
            np.testing.assert_allclose(compute_reward(*goals), step.rewards, atol=1e-6)
            rewards += step.rewards.tolist()
    if task.startswith(("FetchReach", "PointMaze")):
        assert len(set(rewards)) > 1
    if task.startswith("FetchReach"):
        assert [episode.numbers for episode in step.episodes] == [{"success": 1}] * 4


def test_envpools_info_has_a_dict_for_each_environment():
    keywords = dict(max_episode_steps=3, log_info=("elapsed_step",))
    with make_envs("MetaWorld/Reach-v3", 2, 0, **keywords) as envs:
        episodes = play(envs, 3)[-1].episodes
        assert [info["elapsed_step"] for info in envs.info] == [3, 3]
    assert [episode.numbers for episode in episodes] == [{"success": 0, "elapsed_step": 3}] * 2
