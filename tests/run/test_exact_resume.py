"""A run that is stopped in mid-game is the run that was never stopped."""

import signal
import time

import numpy as np
import pytest
import sign_script
from helpers import (
    CATCH,
    TINY,
    checkpoints,
    column,
    contents,
    rows,
    start,
    summary,
    train,
    train_until,
    wait_for,
)

import a3c_pseudocount as a3c
import ddpg
import dqn_atari as dqn
import ppo
import ppo_continuous
import rainbow_atari
import sac
import sbeed
import td3
import td7
from frugalrl.envs import restore
from frugalrl.envs.base import Envs
from frugalrl.envs.envpool import EnvpoolEnvs
from frugalrl.envs.gymnasium import _SEED_PERIOD

WALK = "--env-id tiny_envs:Walk-v0"
SMOOTH_WALK = f"{WALK} --env-kwargs is_continuous=true"
HOPPER = "--env-id Hopper-v4"
STICKY = (
    "--env-id ALE/Breakout-v5 --max-episode-steps 150 --num-envs 2 --frame-size 24 24 "
    "--conv-channels 2 --conv-kernels 8 --conv-strides 8 --hidden-sizes 8"
)
OFF_POLICY = "--hidden-sizes 8 --num-envs 4 --batch-size 8 --learning-starts 64 --buffer-size 300"
FOUR_WALKS = f"{WALK} --num-envs 4 --eval-episodes 0"
CASES = {
    "dqn": (dqn, f"{CATCH} --frame-stack 3 --num-envs 3 --buffer-size 300 --prioritized-replay"),
    "dqn on Atari": (
        dqn,
        f"{STICKY} --learning-starts 64 --buffer-size 300 --prioritized-replay "
        "--imitation-coef 1 --gamma 0.9",
    ),
    "a3c": (
        a3c,
        f"{STICKY} --num-workers 1 --self-imitation --imitation-batch-size 4 --trail-length 40",
    ),
    "ppo": (
        ppo,
        f"{WALK} --num-envs 4 --num-steps 16 --mlp-sizes 8 --recurrent --memory-size 8 "
        "--num-minibatches 4 --update-epochs 4 --imitation-coef 1 --imitation-steps 40",
    ),
    "ppo_continuous": (
        ppo_continuous,
        f"{HOPPER} --num-envs 4 --batch-size 64 --optimizer smorms3",
    ),
    "ddpg": (ddpg, f"{SMOOTH_WALK} {OFF_POLICY} --noise ou --n-step 3 --env-processes 2"),
    "td3": (td3, f"{SMOOTH_WALK} {OFF_POLICY} --prioritized-replay --rebuild-envs"),
    "sac": (sac, f"{HOPPER} {OFF_POLICY} --n-step 3 --prioritized-replay"),
    "sbeed": (sbeed, f"{SMOOTH_WALK} {OFF_POLICY}"),
    "rainbow": (
        rainbow_atari,
        f"{WALK} {OFF_POLICY.replace('sizes', 'size')} --mlp-sizes 8 --train-frequency 4 "
        "--target-network-frequency 100 --exploration-steps 200",
    ),
    "td7": (
        td7,
        f"{SMOOTH_WALK} {OFF_POLICY.replace('hidden-sizes', 'width')} --long-trials-start 200 "
        "--trial-episodes 2 --target-network-frequency 50",
    ),
}


@pytest.fixture
def frequent_seeds(monkeypatch):
    start_record = restore.start_record

    def with_short_period(envs, *given, **named):
        envs._seed_period = 30 if not envs.is_atari else 140
        start_record(envs, *given, **named)

    monkeypatch.setattr(restore, "start_record", with_short_period)


def outcome(run):
    games = rows(run, "charts/episodic_return")
    scores = [(row["global_step"], row["charts/episodic_return"]) for row in games]
    assert len(scores) >= 2
    return summary(run)["state_digest"], scores


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]


@pytest.mark.usefixtures("frequent_seeds")
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * ("Atari" in case)) for case in CASES]
)
def test_a_run_stopped_in_mid_game_equals_one_never_stopped(case, capsys):
    script, flags = CASES[case]
    flags += " --total-timesteps 640 --eval-episodes 0"
    straight = train(flags, script=script).rename("straight")
    for step in (100, 420):
        train_until(step, flags, script=script)
    assert outcome(train(flags, script=script)) == outcome(straight)
    assert warnings_in(capsys) == []


@pytest.mark.usefixtures("frequent_seeds")
def test_a_run_that_sends_its_actions_ahead_as_on_a_gpu_is_the_same_run(monkeypatch):
    flags = f"--env-id CartPole-v1 {TINY} --total-timesteps 640 --eval-episodes 0"
    straight = train(flags, "straight")
    send, sent = EnvpoolEnvs.send, []

    def send_from_the_host(envs, actions):
        send(envs, np.asarray(actions))
        sent.append(envs._pools._sent is not None)

    monkeypatch.setattr(EnvpoolEnvs, "send", send_from_the_host)
    train_until(300, flags)
    assert outcome(train(flags)) == outcome(straight)
    assert sent == [True] * (640 // 8)


def test_a_run_killed_in_mid_game_equals_one_never_stopped():
    flags = f"{FOUR_WALKS} {TINY} --prioritized-replay --total-timesteps {8 * _SEED_PERIOD}"
    straight = train(flags, "straight")
    train_until(500, flags)
    with start(f"{flags} --run-dir run --checkpoint-seconds 0.05") as process:
        wait_for(lambda: any(c.step > 1000 for c in checkpoints("run")), process)
        time.sleep(0.04)  # so that it has steps to lose
        process.kill()
        assert "warning" not in process.communicate()[1]
    assert process.returncode == -signal.SIGKILL
    assert outcome(train(flags)) == outcome(straight)


def test_the_games_of_racing_workers_go_on(monkeypatch):
    flags = f"{WALK} --bonus-beta 0 --hidden-sizes 8 --num-envs 2 --total-timesteps 800"
    seen, work = {}, a3c.work

    def watched(args, envs, state, worker):
        before = envs.obs, envs._scores.copy()
        result = work(args, envs, state, worker)
        seen.setdefault(envs._seeds[0], []).append((before, (envs.obs, envs._scores.copy())))
        return result

    monkeypatch.setattr(a3c, "work", watched)
    train_until(300, f"{flags} --eval-episodes 0", script=a3c)
    assert column(train(flags, script=a3c), "charts/restarts") == [1]
    assert len(seen) == 4
    for jobs in seen.values():
        np.testing.assert_equal([before for before, _ in jobs[1:]], [end for _, end in jobs[:-1]])


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("--rebuild-envs --env-kwargs ignores_seed=step", "", "led to another observation"),
        ("--rebuild-envs", "--rebuild-seconds 1e-9", "longer than --rebuild-seconds 1e-09"),
        ("--rebuild-envs", "--rebuild-seconds 0", None),
        ("", "--rebuild-seconds 0", None),
    ],
)
def test_new_episodes_start_where_the_old_are_not_rebuilt(first, second, cause, capsys):
    flags = f"{FOUR_WALKS} --total-timesteps 400 {first}"
    train_until(40, flags, script=sign_script)
    run = train(f"{flags} {second}", script=sign_script)
    assert summary(run)["finished"]
    game = rows(run, "charts/episodic_length")[0]
    assert game["global_step"] == 40 + 4 * game["charts/episodic_length"]
    assert [cause in line for line in warnings_in(capsys)] == [True] * bool(cause)


def test_an_old_action_that_is_now_refused_only_costs_a_warning(monkeypatch, capsys):
    flags = f"{FOUR_WALKS} --total-timesteps 80 --rebuild-envs"
    step, refusals = Envs.step, [ValueError("not now")]
    train_until(40, flags, script=sign_script)

    def refusing(envs, actions):
        with envs._blame:
            if refusals and envs.num_envs == 4:
                raise refusals.pop()
        return step(envs, actions)

    monkeypatch.setattr(Envs, "step", refusing)
    assert summary(train(flags, script=sign_script))["finished"]
    (warning,) = warnings_in(capsys)
    assert "raised ValueError: not now" in warning


def test_a_signal_in_a_rebuild_ends_the_run_at_once_and_changes_nothing(monkeypatch):
    flags, step = f"{FOUR_WALKS} --total-timesteps 400 --rebuild-envs", Envs.step
    before = contents(train_until(40, flags, script=sign_script))

    def signalling(envs, actions):
        if envs.num_envs == 4:
            signal.raise_signal(signal.SIGTERM)
        return step(envs, actions)

    monkeypatch.setattr(Envs, "step", signalling)
    with pytest.raises(SystemExit, match="143"):
        train(flags, script=sign_script)
    assert contents("run") == before
