import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

from frugalrl import UsageError, make_envs


def play(envs, count, seed=0):
    actions = np.random.default_rng(seed).integers(envs.num_actions, size=(count, envs.num_envs))
    return [envs.step(row) for row in actions]


@pytest.mark.parametrize(
    ("env_id", "sticky", "noops", "fire", "skip"),
    [
        ("PongNoFrameskip-v4", 0, 30, True, 4),
        (" ale_py:PongNoFrameskip-v4 ", 0, 30, True, 4),
        ("PongNoFrameskip-v0", 0.25, 30, True, 4),
        ("Pong-v5", 0, 30, True, 4),
        ("ALE/Pong-v5", 0.25, 1, False, 4),
        ("ALE/TicTacToe3D-v5", 0.25, 1, False, 4),
        ("PongDeterministic-v4", 0, 1, False, 4),
        ("SpaceInvadersDeterministic-v0", 0.25, 1, False, 3),
    ],
)
def test_each_spelling_gets_its_own_protocol(env_id, sticky, noops, fire, skip):
    with make_envs(env_id, 1, 0) as envs:
        names = "repeat_action_probability", "noop_max", "use_fire_reset", "frame_skip"
        assert [envs._config[name] for name in names] == [sticky, noops, fire, skip]
        assert f"envpool: sticky actions {sticky or 'off'}; frame skip {skip}" in envs.protocol
        assert (envs.obs.shape, envs.obs.dtype) == ((1, 4, 84, 84), np.uint8)
        assert envs.time_limit == 108_000 // skip


@pytest.mark.parametrize(
    ("env_id", "words", "start"),
    [
        ("PongNoFrameskip-v4", [], "up to 30 no-ops and FIRE at each start"),
        ("PongNoFrameskip-v4", ["use_fire_reset=false"], "up to 30 no-ops at each start"),
        ("PongNoFrameskip-v4", ["noop_max=1"], "FIRE at each start"),
        ("ALE/Pong-v5", [], "fixed start"),
        ("ALE/Pong-v5", ["noop_max=8"], "up to 8 no-ops at each start"),
    ],
)
def test_the_protocol_tells_the_start_that_is_used(env_id, words, start):
    with make_envs(env_id, 1, 0, env_kwargs=words) as envs:
        assert f"; {start}; " in envs.protocol


@pytest.mark.parametrize(
    ("env_id", "words", "frames", "channels"),
    [
        ("PongNoFrameskip-v4", [], "4 grey", 4),
        ("PongNoFrameskip-v4", ["gray_scale=false"], "4 colour", 12),
        ("Pong-v4", ["obs_type=rgb"], "4 colour", 12),
    ],
)
def test_the_protocol_tells_whether_frames_have_colour(env_id, words, frames, channels):
    with make_envs(env_id, 1, 0, env_kwargs=words) as envs:
        assert envs.obs.size == channels * 84 * 84
        assert f"; {frames} 84x84 frames" in envs.protocol


@pytest.mark.parametrize(
    ("word", "skips", "told"),
    [("frameskip=3", {3}, "3"), ("frameskip=(4,7)", {4, 5, 6}, "4 to 6 at random")],
)
def test_the_protocol_tells_the_frame_skip_that_ale_py_was_given(word, skips, told):
    with make_envs("Pong-v4", 1, 0, env_kwargs=[word]) as envs:
        ale = envs._group.envs[0].unwrapped.ale
        frames = [(envs.step([0]), ale.getFrameNumber())[1] for _ in range(50)]
        assert set(np.diff(frames)) == skips
        assert f"; frame skip {told}; " in envs.protocol


def test_an_option_that_ale_py_lacks_gets_a_message():
    with pytest.raises(UsageError, match=r"--env-kwargs do not fit Pong-v4.*noop_max"):
        make_envs("Pong-v4", 1, 0, env_kwargs=["noop_max=8"])


@pytest.mark.parametrize(("env_id", "sticky"), [("Pong-v4", 0), ("Pong-v0", 0.25)])
def test_random_frame_skip_runs_on_ale_py(env_id, sticky):
    with make_envs(env_id, 1, 0) as envs:
        ale = envs._group.envs[0].unwrapped.ale
        frames = [(envs.step([0]), ale.getFrameNumber())[1] for _ in range(50)]
        assert set(np.diff(frames)) == {2, 3, 4}
        assert ale.getFloat("repeat_action_probability") == sticky
        assert "on ale-py" in envs.protocol
        assert "; frame skip 2 to 4 at random; " in envs.protocol
        assert (envs.obs.shape, envs.obs.dtype) == ((1, 4, 84, 84), np.uint8)


@pytest.mark.parametrize("env_id", ["BreakoutNoFrameskip-v4", "Breakout-v4"])
@pytest.mark.parametrize("episodic_life", [True, False])
def test_lives_end_episodes_but_games_are_counted_whole(env_id, episodic_life):
    with make_envs(env_id, 1, 0, episodic_life=episodic_life) as envs:
        steps = play(envs, 650)
    ends = [time for time, step in enumerate(steps) if step.episodes]
    assert len(ends) >= 2
    for before, end in zip([-1, *ends], ends, strict=False):
        game = steps[before + 1 : end + 1]
        assert sum(step.terminated[0] for step in game) == (5 if episodic_life else 1)
        assert game[-1].episodes == [(0, sum(step.rewards[0] for step in game), len(game))]
        assert (game[0].obs == game[0].obs[:, :1]).all()  # a reset fills the stack with one frame
    assert all(np.array_equal(step.obs[:, 1:], step.next_obs[:, :-1]) for step in steps)


@pytest.mark.parametrize("env_id", ["MontezumaRevengeNoFrameskip-v4", "MontezumaRevenge-v4"])
def test_atari_tells_its_ram_and_lost_lives_and_takes_sticky_actions(env_id):
    left, lives_byte, lost = 4, 58, []
    with make_envs(env_id, 1, 0, episodic_life=False, sticky_actions=0.5) as envs:
        assert "sticky actions 0.5" in envs.protocol
        while not envs.step([left]).episodes:  # off the platform, again and again
            if envs.lost_life[0]:
                lost.append(envs.ram[0, lives_byte])
        assert envs.ram[0, lives_byte] == 5  # of the new game
    assert lost[:5] == [4, 3, 2, 1, 0]


def test_gymnasium_resets_are_no_transitions_and_all_ends_are_reported():
    with make_envs("tiny_envs:Counter-v0", 4, 0) as envs:
        steps = play(envs, 9)
    for time, step in enumerate(steps):
        assert (step.obs[:, 1:] == divmod(time, 3)).all()
        assert (step.next_obs - step.obs == [0, 0, 1]).all()
        assert step.episodes == [(env, 3, 3) for env in range(4) if time % 3 == 2]


@pytest.mark.filterwarnings("error")
def test_envpool_resets_are_no_transitions():
    with make_envs("CartPole-v1", 4, 0, max_episode_steps=15) as envs:
        steps = play(envs, 200)
    assert "envpool" in envs.protocol
    for step in steps:  # the cart's physics ties each pair together
        assert step.next_obs[:, 0] == pytest.approx(
            step.obs[:, 0] + 0.02 * step.obs[:, 1], abs=1e-6
        )
        assert (step.rewards == 1).all()
        assert all(step.truncated[game.env] == (game.length == 15) for game in step.episodes)
    games = [game for step in steps for game in step.episodes]
    assert all(game.score == game.length for game in games)
    assert min(game.length for game in games) < max(game.length for game in games) == 15


@pytest.mark.parametrize("env_id", ["CartPole-v1", "tiny_envs:Counter-v0"])
def test_seeds_repeat_and_share_no_environment(env_id):
    def first_observations(seed):
        with make_envs(env_id, 8, seed) as envs:
            return {row.tobytes() for row in envs.obs}

    assert first_observations(1) == first_observations(1)
    assert len(first_observations(1) | first_observations(2)) == 16


def test_discrete_observations_become_one_hot():
    with make_envs("FrozenLake-v1", 2, 0) as envs:
        assert envs.obs.tolist() == [[1] + [0] * 15] * 2


def test_own_module_is_found_in_the_working_folder(monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    Path("own.py").write_text("import gymnasium\ngymnasium.register('Own-v0', 'tiny_envs:Const')")
    with make_envs("own:Own-v0", 1, 0) as envs:
        assert envs.obs.shape == (1, 1)


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("PongNoFrameSkip-v4", "Nearest: PongNoFrameskip-v4"),
        ("Brekout-v5", "Nearest: Breakout-v5"),
        ("cartpole", "CartPole-v1"),
        ("tiny_envs:Cach-v0", "Nearest: Catch-v0"),
        ("no_such_module:Thing-v0", "No module named 'no_such_module'"),
        ("./my_env.py:Thing-v0", "module:id"),
        ("", "module:id"),
    ],
)
def test_wrong_id_says_what_is_near(env_id, message):
    with pytest.raises(UsageError, match=message):
        make_envs(env_id, 1, 0)


def test_actions_that_would_crash_envpool_are_refused():
    with make_envs("Pong-v5", 2, 0) as envs:
        for actions in ([0], [0, 6], [0, -1], [0, np.nan], [[0], [0]]):
            with pytest.raises(ValueError, match="actions"):
                envs.step(actions)


@pytest.mark.skipif(sys.platform != "linux", reason="hides a library from Linux's loader")
def test_without_libegl_atari_runs_and_mujoco_says_what_to_install(tmp_path):
    for name in ("libEGL.so.1", "libOpenGL.so.0"):
        (tmp_path / name).touch()  # found first, and cannot be loaded
    program = (
        "from frugalrl import make_envs\n"
        "print(make_envs('PongNoFrameskip-v4', 1, 0).step([0]).obs.shape)\n"
        "make_envs('HalfCheetah-v4', 1, 0)"
    )
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert "(1, 4, 84, 84)" in result.stdout
    if version("envpool") == "1.2.5":  # the last for Python 3.11 brings its own libEGL
        assert result.returncode == 0
    else:
        assert "UsageError" in result.stderr
        assert "apt-get install libegl1 libopengl0" in result.stderr
