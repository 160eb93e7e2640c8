"""Whole runs of A3C, on tasks with known answers."""

import copy
import itertools
import json
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import column, contents, evaluate, rows, summary, train, train_until
from tiny_envs import Catch

import a3c_pseudocount as a3c
import frugalrl
from frugalrl import TrainingRun, UsageError, serialize

SMALL = "--conv-channels 8 --conv-kernels 4 --conv-strides 4 --hidden-sizes 32 --eval-episodes 4"
CATCH = f"--env-id tiny_envs:Catch-v0 {SMALL}"
FLAT = "--bonus-beta 0 --hidden-sizes 8 --eval-interval 0"


@pytest.fixture
def workers(monkeypatch):
    """Those of the last run, as they were when it had restored them and as they are now."""
    seen, start_workers = SimpleNamespace(), TrainingRun.workers

    def spying(*given):
        seen.now = start_workers(*given)
        seen.restored = copy.deepcopy(list(seen.now))
        return seen.now

    monkeypatch.setattr(TrainingRun, "workers", spying)
    return seen


@pytest.mark.slow
def test_four_workers_learn_to_catch_without_compiling_for_histories(capsys):
    compiled = a3c.gradients.jitted._cache_size()
    run = train(f"{CATCH} --total-timesteps 20000 --learning-rate 3e-3", script=a3c)
    assert a3c.gradients.jitted._cache_size() == compiled + 1
    scores = column(run, "charts/episodic_return")
    assert set(scores) == {-1, 1}  # no bonus in them
    assert np.mean(scores[:200]) < -0.3 < 0.8 < np.mean(scores[-200:])
    bonus = column(run, "charts/bonus")
    assert bonus[0] > 2 * bonus[-1] > 0
    assert max(column(run, "charts/highscore_samples")) > 0
    assert max(column(run, "charts/staleness")) > 1
    evaluate(f"--evaluate {run} --eval-episodes 50", a3c)
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["mean"] > 0.7


def test_self_imitation_alone_learns_to_catch(monkeypatch):
    def no_gradients(args, state, batch):
        return jax.tree.map(np.zeros_like, state.model.params), {}

    monkeypatch.setattr(a3c, "gradients", no_gradients)
    more = "--self-imitation --bonus-beta 0 --buffer-size 2000 --learning-rate 5e-3 --num-workers 1"
    run = train(f"{CATCH} {more} --total-timesteps 14000", script=a3c)
    scores = column(run, "charts/episodic_return")
    assert np.mean(scores[:48]) < -0.3 < 0.5 < np.mean(scores[-200:])


def test_workers_step_at_the_same_time(monkeypatch):
    """But for the run's first five steps, which one worker plays alone while it compiles."""
    meeting, play, calls = threading.Barrier(4, timeout=60), a3c.collect, itertools.count()

    def play_together(*given):
        if next(calls) >= 5:
            meeting.wait()
        return play(*given)

    monkeypatch.setattr(a3c, "collect", play_together)
    run = train(f"{CATCH} --total-timesteps 200 --eval-interval 0", script=a3c)
    assert column(run, "charts/staleness") == [(0 + 0 + 1 + 2 + 3) / 5]


def test_one_worker_is_never_stale_and_a_seed_gives_the_same_run():
    flags = f"{CATCH} --num-workers 1 --total-timesteps 400"
    runs = [train(flags + more, f"run{i}", a3c) for i, more in enumerate(["", "", " --seed 2"])]
    first, again, other = (summary(run)["state_digest"] for run in runs)
    assert first == again != other
    assert column(runs[0], "charts/staleness") == [0]


@pytest.mark.parametrize("model", ["histogram", "cts"])
def test_each_of_four_workers_gets_its_own_state_back(model, workers):
    flags = f"{CATCH} --density-model {model} --total-timesteps 1600 --eval-interval 0"
    run = train_until(800, flags, script=a3c)
    stopped = list(workers.now)
    assert sum(worker.density.seen for worker in stopped) == summary(run)["global_step"]
    assert summary(run)["updates"] * 40 == summary(run)["global_step"] < 1600

    before = contents(run)
    with pytest.raises(UsageError, match="--num-workers"):
        train(f"{flags} --num-workers 3", script=a3c)
    assert contents(run) == before

    assert summary(train(flags, script=a3c))["global_step"] == 1600
    first_obs, _ = Catch().reset(seed=0)
    frame = first_obs[..., 0].astype(np.int32)

    def what_comes_next(states):
        return [(w.density.learn(frame), w.rng.random(), w.best_score) for w in states]

    expected = what_comes_next(stopped)
    assert what_comes_next(workers.restored) == expected
    assert len({count for count, *_ in expected}) == 4
    assert max(best for *_, best in expected) == 1


def test_checkpoints_and_evaluations_find_all_workers_at_rest(monkeypatch, workers):
    seen, save = [], serialize.save_tree

    def spying(path, tree):
        if path.name == "state.npz":
            played = sum(worker.density.seen for worker in workers.now)
            seen.append((40 * int(tree.updates), played))
        save(path, tree)

    monkeypatch.setattr(serialize, "save_tree", spying)
    more = "--total-timesteps 2000 --eval-interval 600 --checkpoint-seconds 0.01"
    run = train(f"{CATCH} {more}", script=a3c)
    assert len(seen) > 2
    assert all(learned == played for learned, played in seen)
    assert [row["global_step"] for row in rows(run, "eval/episodic_return")] == [
        600,
        1200,
        1800,
        2000,
    ]


def test_a_time_limit_is_not_death():
    more = "--gamma 0.9 --history-length 0 --learning-rate 0.02 --total-timesteps 16000"
    more += " --no-normalize-obs"  # a constant would read as 0, and only a bias would learn
    run = train(f"--env-id tiny_envs:Const-v0 {FLAT} --max-episode-steps 7 {more}", script=a3c)
    value = frugalrl.load(run).model.outputs(np.ones((1, 1), np.float32))[1]
    assert value == pytest.approx([10], rel=0.03)


@pytest.mark.parametrize(
    ("more", "extra"), [("", 1), ("--keep-highscore", 0), ("--history-length 0", 0)]
)
def test_what_counts_as_a_highscore(more, extra, monkeypatch):
    """Counter pays 1 at each of a game's 3 steps, so after the first game it sets no record."""
    rose, play = [], a3c.collect
    monkeypatch.setattr(a3c, "collect", lambda *a: rose.append(step := play(*a)) or step)
    flags = f"--env-id tiny_envs:Counter-v0 {FLAT} --num-workers 1 --total-timesteps 80 {more}"
    train(flags, script=a3c)
    first_game = [more != "--history-length 0"] * 3
    assert [step.is_highscore[0] for step in rose] == first_game + [extra] * 7


def test_no_return_joins_two_episodes(monkeypatch):
    samples, in_batches = [], a3c.in_batches
    monkeypatch.setattr(a3c, "in_batches", lambda *a: samples.extend(a[0]) or in_batches(*a))
    more = "--history-length 0 --gamma 0.5 --learning-rate 1e-12 --total-timesteps 480"
    run = train(f"--env-id tiny_envs:Counter-v0 {FLAT} --num-workers 2 {more}", script=a3c)
    assert set(column(run, "charts/episodic_length")) == {3}
    assert len({obs[0] for obs, *_ in samples}) == 16  # no two workers share an environment
    for (_, episode, time), _, paid in samples:
        left = min(3 - time, 5 - (3 * episode + time) % 5)  # in the episode, and in the round
        assert paid == pytest.approx(2 - 2 / 2**left, abs=1e-4)


def test_a_fault_in_a_worker_ends_the_run_and_its_threads(tmp_path):
    (tmp_path / "fault").write_text("raise")
    with pytest.raises(ConnectionError):
        train(f"--env-id tiny_envs:Faulty-v0 {FLAT}", script=a3c)
    assert "the game has gone" in (tmp_path / "run/traceback.txt").read_text()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("worker")]


def test_atari_logs_raw_scores_but_learns_from_clipped_ones(monkeypatch):
    paid, samples = [], a3c.make_samples
    monkeypatch.setattr(a3c, "make_samples", lambda *a: paid.append(a[3].max()) or samples(*a))
    flags = "--env-id SpaceInvadersNoFrameskip-v4 --preset itsukara --num-workers 2 --episodic-life"
    more = "--hidden-sizes 8 --max-episode-steps 200 --total-timesteps 600 --eval-interval 0"
    scores = column(train(f"{flags} {more}", script=a3c), "charts/episodic_return")
    assert max(scores) >= 10
    assert all(score % 5 == 0 for score in scores)
    assert max(paid) == 1


@pytest.mark.parametrize("preset", ["bellemare", "montezuma"])
def test_montezuma_logs_its_rooms(preset):
    more = "--num-workers 2 --num-envs 1 --hidden-sizes 8 --total-timesteps 40 --eval-interval 0"
    (row,) = rows(train(f"--preset {preset} {more}", script=a3c), "charts/rooms")
    assert (row["charts/rooms"], row["rooms/1"]) == (1, 40)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id CartPole-v1 --bonus-beta 0.1", "--bonus-beta needs uint8 images"),
        ("--env-id Pendulum-v1 --bonus-beta 0", "discrete"),
        (f"{CATCH} --sticky-actions 0.25", "Atari only"),
        (f"{CATCH} --num-steps 1e6 --num-envs 200 --num-workers 2", "would fit with --num-steps"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        train(flags, script=a3c)
