"""The user's environment is seeded once, and stepped only to train and to evaluate."""

import io
import itertools
import json
import os
import pickle
import re
import time
from pathlib import Path

import gymnasium as gym
import living_envs
import numpy as np
import pytest
import sign_script
from helpers import (
    checkpoints,
    column,
    edited_copy,
    parse,
    play_episodes,
    run_main,
    run_script,
    stopped_at,
    summary,
)
from living_envs import noted
from sign_runs import evaluate, train, train_until
from trained import SMALL

import a3c_pseudocount as a3c
import ddpg
import dqn_atari as dqn
import frugalrl
import ppo
import sac
import td3
import td7
from frugalrl import TrainingRun, UsageError, make_envs, signals, system
from frugalrl.envs import pickling
from frugalrl.model_file import notes_of
from frugalrl.run import dry_run

ONE = "--num-envs 1 --eval-episodes 0"
PRICES = "--env-id living_envs:Sign --env-kwargs shift=30000 stretch=100"


def name_of(script):
    return script.__name__


def flags_for(script, env):
    return f"--env-id living_envs:{env} {SMALL.get(script, '')} --eval-episodes 0"


def scores(run="run"):
    return column(run, "charts/episodic_return")


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize("script", [dqn, ppo, a3c], ids=name_of)
def test_only_training_moves_it_and_a_resume_goes_on_with_its_seed(script):
    flags = f"{flags_for(script, 'Robot')} --num-envs 4 --total-timesteps 320"
    run_main(script, f"{flags} --dry-run")
    assert noted("move") == 0
    train_until(150, flags, script=script)
    assert noted("move") == summary("run")["global_step"]
    train(flags, script=script)
    assert noted("move") == summary("run")["global_step"] == 320
    seeds = {word for word in Path("world.txt").read_text().split() if word.startswith("seed-")}
    assert len(seeds) == 4


@pytest.mark.parametrize("env", ["Robot", "Camera"])
def test_no_export_and_no_load_moves_it(env):
    train(f"--env-id living_envs:{env} {ONE} --total-timesteps 80")
    run_main(sign_script, "--evaluate run --export policy.onnx")
    frugalrl.load("run")
    assert Path("policy.onnx").exists()
    assert noted("move") == 80


def test_it_is_seeded_once_however_long_the_run():
    train(f"--env-id living_envs:Robot {ONE} --total-timesteps 1200")
    assert noted("seed") == 1


def test_a_task_that_the_seed_decides_stays_one_task():
    train(f"--env-id living_envs:SeededTask {ONE} --total-timesteps 4000")
    assert set(scores()) in ({0}, {10})


@pytest.mark.parametrize(
    ("env", "first", "second"),
    [
        ("living_envs:Curriculum", "", ""),
        ("living_envs:Curriculum", "--num-envs 2 --env-processes 2", "--env-processes 0"),
        ("living_envs:EasyCurriculum", "", ""),
        ("living_envs:ViewedCurriculum", "", ""),
        ("CartPole-v1 --env-wrappers living_envs:Levels --max-episode-steps 5", "", ""),
    ],
)
def test_a_curriculum_goes_on(env, first, second, capsys):
    flags = f"--env-id {env} {ONE} --total-timesteps 300 {first}"
    train_until(106, flags)
    train_until(206, f"{flags} {second}")
    train(f"{flags} {second}")
    count = 2 if first else 1
    assert scores() == np.repeat(np.arange(len(scores()) // count) + 1, count).tolist()
    assert summary("run")["state_digest"] == summary(train(flags, "straight"))["state_digest"]
    assert "warning" not in capsys.readouterr().err


def test_an_edited_class_goes_on_with_its_state_and_its_new_attributes():
    def curriculum(**more):
        return type("Mine", (living_envs.Curriculum,), more)()

    old, new, file = (
        curriculum(),
        curriculum(pay=lambda self, _: self.level + self.bonus),
        io.BytesIO(),
    )
    old.reset(), old.reset()
    new.bonus = 0.5
    pickling.dump(old, None, file, {}, {})
    loaded, _ = pickling.load(io.BytesIO(file.getvalue()), new, {})
    assert loaded.step(0)[1] == 2.5


IN_SCRIPT = """
import enum, living_envs
class Side(enum.Enum):
    LONG = 1
class Trade(living_envs.Sign):
    def __init__(self):
        super().__init__()
        self.side = Side.LONG
    def pay(self, action):
        return float(self.side is Side.LONG)
"""


@pytest.mark.parametrize("processes", [(0, 2), (2, 0)])
def test_what_the_script_itself_defines_is_found_again(processes):
    script = edited_copy(sign_script.__file__, ("ALGORITHM = ", f"{IN_SCRIPT}ALGORITHM = "))
    flags = f"--env-id __main__:Trade {ONE} --num-envs 2 --total-timesteps 120 --run-dir run"
    with stopped_at(46):
        run_script(script, f"{flags} --env-processes {processes[0]}")
    run_script(script, f"{flags} --env-processes {processes[1]}")
    assert scores() == [10] * 12


def test_a_level_that_all_copies_share_goes_on_shared(monkeypatch):
    def start_process():
        monkeypatch.setattr(living_envs, "TEACHER", living_envs.Teacher())
        monkeypatch.setattr(living_envs, "PLAN", {"level": 0})
        monkeypatch.setattr(living_envs, "EPISODES", 0)
        monkeypatch.setattr(living_envs.SharedCurriculum, "begun", 0)

    flags = f"--env-id living_envs:SharedCurriculum {ONE} --num-envs 2 --total-timesteps 120"
    for stop in (46, 86):
        start_process()
        train_until(stop, flags)
    start_process()
    train(flags)
    levels = living_envs.TEACHER.level, living_envs.PLAN["level"], living_envs.EPISODES
    assert (*levels, living_envs.SharedCurriculum.begun) == (14,) * 4


def test_an_open_file_goes_on_at_its_line_until_it_is_changed(capsys):
    def write(first):
        lines = (f"{number} \N{EURO SIGN}\r\n" for number in range(first, first + 50))
        Path("rows.txt").write_bytes("".join(lines).encode())

    flags = f"--env-id living_envs:Reader --env-kwargs data=rows.txt {ONE} --total-timesteps 100"
    write(first=1)
    train_until(45, flags)
    train_until(70, flags)
    write(first=101)
    train(flags)
    assert "rows.txt has changed. The run goes on with the new data." in capsys.readouterr().out
    assert scores() == [*range(1, 8), 102, 103, 104]


def test_a_mapped_data_set_stays_out_of_the_checkpoints():
    np.save("rows.npy", np.zeros(10**6))
    flags = f"--env-id living_envs:Table --env-kwargs data=rows.npy {ONE} --total-timesteps 80"
    (saved,) = checkpoints(train_until(40, flags))[0].path.rglob("*.pickle")
    assert saved.stat().st_size < 20_000
    assert summary(train(flags))["finished"]


@pytest.mark.parametrize(("flag", "replayed"), [("", 0), ("--rebuild-envs", 45)])
def test_one_that_holds_a_socket_starts_anew_as_the_run_said(flag, replayed, capsys):
    flags = f"--env-id living_envs:Connected {ONE} --total-timesteps 100 {flag}"
    train_until(45, flags)
    before_training = capsys.readouterr().out.partition("step ")[0]
    assert ("cannot be saved (TypeError: cannot pickle 'socket'" in before_training) == (not flag)
    train(flags)
    assert noted("move") == 100 + replayed
    assert len(scores()) == (10 if flag else 9)
    assert len({x for x in Path("world.txt").read_text().split() if "seed-" in x}) == 1


def test_one_that_can_no_longer_be_saved_says_so_and_goes_on(capsys):
    flags = f"--env-id living_envs:LocksLater {ONE} --total-timesteps 100"
    train_until(45, flags)
    assert "makes an environment anew: TypeError" in capsys.readouterr().err
    assert summary(train(flags))["finished"]
    assert "new episodes start" in capsys.readouterr().err


def test_rebuilding_counts_in_a_runs_identity_and_its_absence_changes_nothing():
    flags = f"--env-id CartPole-v1 {ONE} --num-envs 100 --total-timesteps 105e3"
    usual, without = train(flags, "usual"), train(f"{flags} --no-rebuild-envs", "without")
    assert scores(usual) == scores(without)
    train_until(40, f"--env-id living_envs:Sign {ONE}")
    with pytest.raises(UsageError, match="--rebuild-envs is False there"):
        train("--rebuild-envs")


@pytest.mark.parametrize(
    "wrapper", ["normalized", "as_in_cleanrl", "Centred", "normalized_and_stacked"]
)
def test_a_model_is_played_with_the_statistics_of_its_wrappers(wrapper, capsys):
    flags = f"{PRICES} --env-wrappers living_envs:{wrapper} --num-envs 1"
    train(f"{flags} --total-timesteps 2000 --eval-episodes 30")
    evaluate("--evaluate run --eval-episodes 30")
    assert min(last_json(capsys)["mean"], *column("run", "eval/episodic_return")) > 9.4

    agent, env = frugalrl.load("run"), living_envs.Sign(shift=30000, stretch=100)
    prices = np.array([[30_050, 30_000, 30_000], [29_950, 30_000, 30_000]] * 20, np.float32)
    if wrapper == "normalized_and_stacked":
        with pytest.raises(UsageError, match=r"FrameStackObservation.*agent\.freeze"):
            agent.act(prices)
    else:
        assert agent.act(prices).tolist() == [1, 0] * 20
        assert agent.act(prices[:1].repeat(5000, axis=0)).all()  # so they are frozen
    env = agent.freeze(getattr(living_envs, wrapper)(env))
    firsts = [(env.reset(seed=seed)[0], env.unwrapped.x[0] > 0) for seed in range(40)]
    assert np.mean([agent.act([obs])[0] == answer for obs, answer in firsts]) > 0.9

    if wrapper == "normalized_and_stacked":
        with pytest.raises(SystemExit, match="2"):
            run_main(sign_script, "--evaluate run --export policy.onnx")
        return
    import onnxruntime

    run_main(sign_script, "--evaluate run --export policy.onnx")
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": prices})
    assert actions.tolist() == [1, 0] * 20


def test_statistics_go_on_without_the_object_and_in_a_new_run():
    def count(run):
        statistics = notes_of(Path(run, "best_model.npz")).statistics
        return statistics["0.NormalizeObservation.obs_rms.count"]

    flags = f"--env-id living_envs:Connected --env-wrappers living_envs:normalized {ONE}"
    flags += " --mlp-sizes 4"
    train_until(100, f"{flags} --total-timesteps 200", script=dqn)
    assert count(train(flags, script=dqn)) > 220
    assert count(train(f"{flags} --init-from run --total-timesteps 10", "next", script=dqn)) > 230


@pytest.mark.parametrize(
    ("script", "wrapper", "score", "length"),
    [
        (sign_script, "counted_then_scaled", 10, 10),
        (sign_script, "only_scaled", 10, 10),
        (sign_script, "counted_then_clipped_and_cut", 7, 7),
        (sign_script, "Lives", 10, 10),
        (sign_script, "Logged", 4, 4),
        (ppo, "counted_then_scaled", 10, 10),
    ],
)
def test_a_score_is_the_environments_own(script, wrapper, score, length):
    flags = (
        f"{flags_for(script, 'Long')} --env-kwargs length=10 --env-wrappers living_envs:{wrapper}"
    )
    train(f"{flags} --num-envs 4 --total-timesteps 320 --eval-episodes 4", script=script)
    assert set(scores()) == set(column("run", "eval/episodic_return")) == {score}
    assert set(column("run", "charts/episodic_length")) == {length}


def filled_replay(env, script=sac, **options):
    one_step = {"n_step": 1} if script is td3 else {}
    args, rng = script.Args(her=True, buffer_size=200, **one_step), np.random.default_rng(0)
    with make_envs(
        f"living_envs:{env}", 2, 0, actions="continuous", structured=True, **options
    ) as envs:
        replay = script.make_replay(args, envs.describe())
        for _ in range(150):
            replay.add_steps(envs.step(envs.random_actions(rng)))
        replay.save("replay.npz")
        loaded = replay.alike(200)
        loaded.load("replay.npz")
        batch = loaded.sample(500)
    goals = batch.next_obs
    return batch, np.linalg.norm(goals["achieved_goal"] - goals["desired_goal"], axis=1)


@pytest.mark.parametrize(
    ("script", "env", "processes"),
    [(ddpg, "Reach", 0), (td3, "Reach", 0), (td7, "Reach", 0), (sac, "ReachInBatches", 2)],
)
def test_a_reward_in_hindsight_gets_the_info_of_its_own_step(script, env, processes):
    batch, distances = filled_replay(env, script, processes=processes)
    assert 50 < (distances < 0.15).sum() < 450
    wanted = (distances < 0.15) - 1 - 0.01 * (batch.actions**2).sum(axis=1)
    np.testing.assert_allclose(batch.rewards, wanted, atol=1e-6)


def test_the_infos_of_rays_actors_arrive_with_their_steps():
    args, rng = sac.Args(her=True, buffer_size=200), np.random.default_rng(0)
    with make_envs("living_envs:Reach", 2, 0, actions="continuous", structured=True) as envs:
        replay = sac.make_replay(args, envs.describe())
        pack = pickle.loads(pickle.dumps(replay.packer()))
        replay.add_chunk(pack((envs.step(envs.random_actions(rng)) for _ in range(40)), 80), 0)
        batch = replay.sample(100)
    efforts = 0.01 * (batch.actions**2).sum(axis=1)
    assert set(np.round(batch.rewards + efforts, 5)) == {-1, 0}


def test_a_reward_in_hindsight_is_the_outermost_wrappers():
    batch, distances = filled_replay("Reach", env_wrappers=["living_envs:Dense"])
    assert np.isclose(batch.rewards, -distances).mean() > 0.7  # the others keep their own goal


def test_hindsight_with_infos_resumes_exactly():
    flags = f"{flags_for(sac, 'Reach')} --her --total-timesteps 240"
    train_until(130, flags, script=sac)
    resumed, straight = (summary(train(flags, run, script=sac)) for run in ("run", "straight"))
    assert resumed["state_digest"] == straight["state_digest"]
    assert resumed["updates"] > 0


@pytest.mark.parametrize(("script", "env"), [(td7, "living_envs:Reach"), (sac, "FetchReach-v4")])
def test_a_hindsight_replay_that_cannot_fit_is_refused(script, env):
    with pytest.raises(UsageError, match="It would fit with --buffer-size"):
        train(f"--env-id {env} --her --buffer-size 1e9 --total-timesteps 1e9", script=script)


def test_an_evaluation_plays_a_long_episode_to_its_end(monkeypatch):
    monkeypatch.setattr("frugalrl.evaluate.step_keys", lambda seed: itertools.repeat(None))
    with make_envs("living_envs:Long", 1, 0, env_kwargs=["length=40000"]) as envs:
        (episode,) = play_episodes(envs, lambda *_: [0], None, count=1, seed=(0,))
    assert episode.score == 40_000


@pytest.mark.parametrize(("length", "score", "cut"), [(None, 50, [2]), (120, 120, [])])
def test_only_an_episode_far_longer_than_those_of_training_is_cut_and_says_so(
    length, score, cut, monkeypatch, capsys
):
    monkeypatch.setattr("frugalrl.evaluate.STEP_LIMIT", 50)
    flags = f"--env-id living_envs:Long --env-kwargs length={length} {ONE} --total-timesteps 130"
    train(f"{flags} --eval-episodes 2")
    assert column("run", "eval/episodic_return") == [score]
    assert column("run", "eval/cut_episodes") == cut
    assert ("2 of 2 episodes were cut at 50 steps" in capsys.readouterr().out) == bool(cut)
    evaluate("--evaluate run --eval-episodes 2")
    result = last_json(capsys)
    assert (result["mean"], result.get("cut")) == (score, *(cut or [None]))


@pytest.mark.parametrize(
    ("script", "more"),
    [
        (sign_script, ""),
        (a3c, ""),
        (sign_script, "--env-kwargs status=3 --num-envs 2 --env-processes 2"),
    ],
)
def test_an_environment_that_quits_is_named_and_the_run_is_saved(script, more, capsys):
    flags = f"{flags_for(script, 'Quits')} --num-envs 1 --total-timesteps 320 --run-dir run {more}"
    with pytest.raises(SystemExit, match="1"):
        run_main(script, flags)
    assert "the environment living_envs:Quits tried to end the program" in capsys.readouterr().err
    assert checkpoints("run")[0].step >= 100
    assert not summary("run")["finished"]
    if not more:
        run_main(script, flags)
        assert scores()[:12] == [*range(1, 11), 12, 13]


@pytest.mark.parametrize(
    ("script", "processes"),
    [(sign_script, 2), (sign_script, 0), (a3c, 2)],
    ids=["worker", "here", "a3c"],
)
def test_a_signal_brings_a_checkpoint_though_an_environment_hangs(script, processes, monkeypatch):
    monkeypatch.setenv("TRAINER", str(os.getpid()))
    monkeypatch.setattr(signals, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr("frugalrl.envs.subprocess.CLOSING_SECONDS", 0.2)
    flags = f"{flags_for(script, 'Hangs')} --num-envs 2 --env-processes {processes}"
    with pytest.raises(SystemExit, match="143"):
        train(f"{flags} --total-timesteps 400", script=script)
    assert checkpoints("run")[0].step >= 180
    assert summary(train(flags, script=script))["finished"]


@pytest.mark.parametrize("slow", ["resume", "evaluation"])
def test_each_command_makes_progress_however_short_its_time(slow, monkeypatch):
    def slowly(function):
        return lambda *given: time.sleep(0.05) or function(*given)

    monkeypatch.setattr(TrainingRun, "_resume", slowly(TrainingRun._resume))
    flags = f"--env-id CartPole-v1 {ONE} --total-timesteps 4 --max-seconds 1e-9"
    flags += " --eval-episodes 2 --eval-interval 2" * (slow == "evaluation")
    finished = [summary(train(flags))["finished"] for _ in range(6)]
    assert finished[-1] and not finished[0]
    assert len(column("run", "eval/episodic_return")) == 2 * (slow == "evaluation")


def test_the_plan_counts_the_environments_and_an_evaluation_opens_those_that_fit(monkeypatch):
    monkeypatch.setattr(system, "resident_memory", lambda: 50_000_000 * noted("made"))
    flags = f"--env-id living_envs:Heavy {ONE} --total-timesteps 8 --eval-episodes 10"
    plan = dry_run(parse(f"{flags} --dry-run", sign_script), sign_script.ALGORITHM)
    sizes = {item.name: item.size for item in plan.items}
    assert sizes["environments in training (1)"] == 50e6
    assert sizes["environments in an evaluation (10)"] == 500e6
    assert 300e6 < sizes["the environments in the checkpoints"] < 301e6

    monkeypatch.setattr(system, "free_memory", lambda: (400e6, "free RAM"))
    train(flags)
    assert noted("made") == 1 + 1 + 4
    with pytest.raises(UsageError, match="takes 50 MB of RAM, so only 10 of 64 fit"):
        train(f"{flags} --num-envs 64", "many")


def test_the_memory_of_an_environment_is_measured():
    class Large(living_envs.Sign):
        def __init__(self):
            super().__init__()
            self.pages = __import__("mmap").mmap(-1, 40_000_000)  # not from memory that is free
            self.pages.write(bytes(40_000_000))

    gym.register("Large-v0", Large)
    with make_envs("Large-v0", 2, 0) as envs:
        assert 35e6 < envs.bytes_each < 90e6


@pytest.mark.parametrize(("key", "backend"), [("frameskip", "gymnasium"), ("frame_skip", "auto")])
def test_a_frame_skip_is_applied(key, backend):
    options = dict(env_kwargs=[f"{key}=2"], backend=backend)
    with make_envs("ALE/Pong-v5", 1, 0, **options) as envs:
        assert "frame skip 2," in envs.protocol
        if backend == "gymnasium":
            envs.step([0])
            assert envs.info[0]["episode_frame_number"] == 2


def test_a_frame_skip_in_the_other_librarys_spelling_is_refused():
    with pytest.raises(UsageError, match="frameskip is not an option"):
        make_envs("PongNoFrameskip-v4", 1, 0, env_kwargs=["frameskip=2"])


@pytest.mark.parametrize("typed", ["1.10", "2024_01", "+4420", "0x1f", "00", "[1.9,1.10]"])
def test_a_number_that_would_lose_what_was_typed_is_asked_about(typed):
    with pytest.raises(UsageError, match=re.escape(f"version={typed}: is")):
        make_envs("living_envs:Sign", 1, 0, env_kwargs=[f"version={typed}"])


def test_other_numbers_and_quoted_text_are_read_as_before():
    words = ["a='1.10'", "b=10.0", "c=1e-4", "d=1_000", "e=.5", "f=-0.25", "g=007", "h=0", "i=5."]
    with make_envs("living_envs:Sign", 1, 0, env_kwargs=words) as envs:
        options = envs._group.envs[0].unwrapped.options
    assert list(options.values()) == ["1.10", 10.0, 1e-4, 1000, 0.5, -0.25, "007", 0, 5.0]


def test_pendulum_is_gymnasiums_task():
    with make_envs("Pendulum-v1", 1, 0) as envs:
        own = gym.make("Pendulum-v1")
        own.reset(seed=envs._seeds[0])
        speeds = []
        for _ in range(150):
            action = np.float32([2 if envs.obs[0, 2] > 0 else -2])
            speeds.append(envs.step([action]).next_obs[0, 2])
            np.testing.assert_allclose(envs.obs[0], own.step(action)[0], atol=1e-6)
    assert max(np.abs(speeds)) == 8  # where envpool's differs


@pytest.mark.parametrize("task", ["Humanoid-v4", "HumanoidStandup-v4"])
@pytest.mark.parametrize("backend", ["auto", "envpool"])
def test_a_humanoid_feels_the_ground_unless_envpools_own_task_is_asked_for(task, backend):
    with make_envs(task, 1, 0, backend=backend) as envs:
        forces = [envs.step(np.zeros((1, 17))).next_obs[0, -84:] for _ in range(15)]
        assert np.any(forces) == ("unlike Gymnasium's" not in envs.protocol) == (backend == "auto")
