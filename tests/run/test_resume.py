"""Stopping a run and going on with it."""

import json
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sign_script
from helpers import (
    CATCH,
    TINY,
    checkpoints,
    column,
    contents,
    edited_copy,
    rows,
    run_script,
    start,
    summary,
    train,
    train_until,
    wait_for,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dqn_atari
from frugalrl import UsageError, make_envs, serialize
from frugalrl.evaluate import _split

BANDIT = (
    f"--env-id tiny_envs:Bandit-v0 {TINY} --buffer-size 200 --train-frequency 4 --log-interval 80 "
    "--exploration-steps 200"
)
SCREEN = (
    f"{CATCH} --env-id tiny_envs:GreyScreen-v0 --frame-stack 2 --buffer-size 200 "
    "--learning-starts 64"
)


def learning_history(run_dir):
    names = ["charts/episodic_return", "losses/td_loss", "eval/episodic_return"]
    return {name: [(r["global_step"], r[name]) for r in rows(run_dir, name)] for name in names}


def assert_tensorboard_agrees(run_dir):
    events = EventAccumulator(str(run_dir), {"scalars": 0}).Reload()
    for name, points in learning_history(run_dir).items():
        shown = [(event.step, event.value) for event in events.Scalars(name)]
        np.testing.assert_allclose(shown, points, rtol=1e-6)


@pytest.mark.parametrize(
    "flags", [BANDIT, f"{SCREEN} --prioritized-replay"], ids=["vectors", "images"]
)
def test_a_run_stopped_again_and_again_equals_one_never_stopped(flags):
    flags += " --total-timesteps 640 --eval-interval 160 --exploration-steps 200"
    straight = train(flags).rename("straight")
    # Around the first update, in an evaluation's round, after the ring wraps, and at the end.
    for step in (8, 64, 72, 160, 328, 336, 640):
        run = train_until(step, flags)
        assert (summary(run)["global_step"], summary(run)["finished"]) == (step, False)
    train(flags)
    for name in ("state_digest", "updates", "best_eval_return", "finished"):
        assert summary(run)[name] == summary(straight)[name]
    assert learning_history(run) == learning_history(straight)
    assert column(run, "wall_time") == sorted(column(run, "wall_time"))
    assert column(run, "charts/restarts") == [1, 2, 3, 4, 5, 6, 7]
    assert_tensorboard_agrees(run)


def test_a_signal_in_the_last_evaluation_leaves_it_to_the_next_command(monkeypatch):
    flags, split = "--env-id tiny_envs:Const-v0 --total-timesteps 80", _split
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(
            "frugalrl.evaluate._split", lambda k: signal.raise_signal(signal.SIGINT) or split(k)
        )
        train(flags, script=sign_script)
    stopped = summary("run")
    assert (checkpoints("run")[0].step, stopped["finished"]) == (80, False)
    assert column(train(flags, script=sign_script), "eval/episodic_return") == [10]
    assert summary("run")["state_digest"] == stopped["state_digest"]
    assert summary("run")["finished"]


def test_episodes_that_are_not_rebuilt_are_cut_off_and_there_is_no_second_warm_up(monkeypatch):
    flags = f"--env-id tiny_envs:Const-v0 {TINY} --num-envs 1 --total-timesteps 96 --gamma 0.5"
    train_until(73, f"{flags} --rebuild-seconds 0")
    replays, make_replay = [], dqn_atari.make_replay
    monkeypatch.setattr(
        dqn_atari, "make_replay", lambda *a: replays.append(make_replay(*a)) or replays[-1]
    )
    run = train(flags)
    assert summary(run)["updates"] == 4
    assert [r["global_step"] for r in rows(run, "charts/episodic_length")][-3:] == [70, 83, 93]
    assert set(column(run, "charts/episodic_return")) == {10}
    batch = replays[-1].sample(3000, n_step=5, gamma=0.5)
    assert set(batch.indices) == set(range(96))
    assert set(batch.discounts[batch.indices == 71]) == {
        0.25
    }  # two steps to the stop, and no death


@pytest.mark.parametrize("env_id", ["CartPole-v1", "tiny_envs:Bandit-v0"])
def test_restarted_environments_do_not_repeat_the_first_episodes(env_id):
    with make_envs(env_id, 2, 1) as stopped, make_envs(env_id, 2, 1) as resumed:
        first = resumed.obs
        stopped.step([0, 1])
        resumed.restart(json.loads(json.dumps(stopped.snapshot())), step=2)
        assert not np.isin(resumed.obs, first).any()


def test_a_finished_run_says_so_and_a_larger_total_extends_it(capsys):
    straight = train(f"{BANDIT} --total-timesteps 640").rename("straight")
    before = contents(train(f"{BANDIT} --total-timesteps 160"))
    train(f"{BANDIT} --total-timesteps 160 --log-interval 7")
    assert "already finished" in capsys.readouterr().out
    assert contents("run") == before
    for change in ("--gamma 0.5", "--total-timesteps 80", "--mlp-sizes 16 16", "--seed 2"):
        with pytest.raises(UsageError, match=f"{change.split()[0]} is .* there, not"):
            train(f"{BANDIT} --total-timesteps 640 {change}")
    assert contents("run") == before
    run = train(f"{BANDIT} --total-timesteps 640")
    assert summary(run)["state_digest"] == summary(straight)["state_digest"]


def test_going_back_and_forward_again_gives_one_history_each_time():
    flags = f"{BANDIT} --total-timesteps 640 --eval-interval 80"
    for step in (88, 168, 248):
        run = train_until(step, flags)
    furthest = (run / "metrics.jsonl").read_bytes(), (run / "best_model.npz").read_bytes()
    with pytest.raises(UsageError, match="kept steps are 88, 168, 248"):
        train(f"{flags} --resume-from 100")

    train_until(104, f"{flags} --resume-from 88")
    train_until(120, flags)  # the new line goes on, though the old one got further
    assert [checkpoint.step for checkpoint in checkpoints(run)] == [120, 104, 88, 248, 168]
    assert len(rows(run, "charts/episodic_return")) == 120
    assert column(run, "eval/episodic_return") == [summary(run)["best_eval_return"]]
    assert_tensorboard_agrees(run)

    train_until(256, f"{flags} --resume-from 248")
    assert (run / "metrics.jsonl").read_bytes().startswith(furthest[0])
    assert (run / "best_model.npz").read_bytes() == furthest[1]
    assert len(rows(run, "charts/episodic_return")) == 256
    assert_tensorboard_agrees(run)


def test_an_edited_script_starts_anew_and_says_how_to_continue(capsys):
    flags = "--total-timesteps 1e9 --max-seconds 1e-9"
    source = edited_copy(sign_script.__file__).read_text()
    run_script("mine.py", flags)
    (old,) = Path("runs").iterdir()
    edited_copy(sign_script.__file__, ("    env_id: ", "    my_flag: int = 3\n    env_id: "))
    run_script("mine.py", flags)
    assert f"add --run-dir {old}\n" in capsys.readouterr().out
    assert len(list(Path("runs").iterdir())) == 2
    run_script("mine.py", f"{flags} --run-dir {old}")
    assert (old / "mine_earlier_1.py").read_text() == source
    assert "my_flag" in (old / "mine.py").read_text()
    with pytest.raises(UsageError, match=r"mine\.py made it, with --my-flag"):
        train(flags, old, sign_script)


def test_two_processes_cannot_share_a_folder():
    flags = "--total-timesteps 1e9 --max-seconds 100"
    with start(f"{flags} --run-dir run", [sign_script.__file__]) as process:
        try:
            wait_for(Path("run/metrics.jsonl").exists, process)
            with pytest.raises(UsageError, match="in use by another process"):
                train(flags, script=sign_script)
        finally:
            process.kill()
    run = train_until(8, flags, script=sign_script)
    assert summary(run)["global_step"] == 8  # the lock went with the process


@pytest.mark.parametrize(
    "name", ["config.json", "metrics.jsonl", "events.out.tfevents.1.host", "checkpoints/model.pt"]
)
def test_a_foreign_folder_is_refused_and_left_alone(name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text('{"lr": 3}')
    with pytest.raises(UsageError, match="--run-dir run"):
        train("", script=sign_script)
    assert contents("run") == {Path("run", name): b'{"lr": 3}'}


def test_any_state_comes_back_as_it_was():
    def state_of(seed):
        return {
            "key": jax.random.key(seed),
            "half": jnp.full(2, seed, jnp.bfloat16),
            "on_host": np.full(2, seed + 1e-12),
            "count": seed,
            "best": -np.inf,
        }

    serialize.save_tree(path := Path("state.npz"), state_of(1))
    state = serialize.load_tree(path, state_of(2))
    assert serialize.digest(state) == serialize.digest(state_of(1))
    assert jax.tree.map(type, state) == jax.tree.map(type, state_of(1))
    with pytest.raises(UsageError, match="new_field is absent"):
        serialize.load_tree(path, state | {"new_field": 0})
