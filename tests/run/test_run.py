"""The run's folder, its logs and its end."""

import json
import os
import pty
import weakref
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sign_script
from helpers import (
    ROOT,
    TINY,
    column,
    command,
    edited_copy,
    parse,
    rows,
    run_script,
    start,
    summary,
    train,
    video_frames,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dqn_atari
from frugalrl import UsageError, open_run, serialize, timing
from frugalrl.terminal import Speed
from replay import Replay

CONST = f"--env-id tiny_envs:Const-v0 {TINY}"


def test_pong_from_the_command_line_to_an_evaluated_model(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.delenv("NPROC")
    flags = (
        "--env-id ALE/Pong-v5 --num-envs 2 --total-timesteps 600 --learning-starts 400 "
        "--max-episode-steps 150 --eval-episodes 2 --capture-video --log-interval 100 "
        "--preset laptop"
    )
    stdout, stderr = command(flags)
    (run,) = Path("runs").iterdir()
    assert run.name.startswith("dqn_atari__ALE-Pong-v5__1__")
    assert "sticky actions 0.25" in stdout
    assert "step 600/600" in stdout
    assert "Where the time went" in stdout
    assert "\x1b" not in stdout
    assert "Warning" not in stderr

    config = json.loads((run / "config.json").read_text())
    assert config["settings"]["learning_starts"] == 400
    assert {"python", "jax", "envpool"} <= config["versions"].keys()
    assert (run / "dqn_atari.py").read_bytes() == (ROOT / "dqn_atari.py").read_bytes()
    result = summary(run)
    assert (result["global_step"], result["updates"], result["finished"]) == (600, 25, True)
    assert result["steps_per_second"] > 0
    assert all(result["seconds"][phase] > 0 and phase in stdout for phase in timing.PHASES)

    assert column(run, "charts/episodic_length") == [150] * 4
    last = rows(run, "losses/td_loss")[-1]
    assert last["replay/size"] == 600
    assert 0 < last["replay/bytes"] < 600 * 84 * 84 / 5
    assert sum(last[name] for name in last if name.startswith("time/")) == pytest.approx(
        1, abs=1e-3
    )
    assert column(run, "wall_time") == sorted(column(run, "wall_time"))
    events = EventAccumulator(str(run)).Reload().Scalars("losses/td_loss")
    assert [event.value for event in events] == pytest.approx(column(run, "losses/td_loss"))
    assert [event.step for event in events] == [500, 600]
    frames = video_frames(run / "videos/step-600.mp4")
    assert frames.shape == (150, 210, 160, 3)
    assert frames[0].std() > 10
    assert (frames[40] != frames[100]).any()

    played = json.loads(command(f"--evaluate {run} --eval-episodes 3")[0].splitlines()[-1])
    assert played["lengths"] == [150] * 3
    assert played["mean"] == np.mean(played["returns"]) < 0

    command(flags + " --no-capture-video --eval-interval 0 --run-dir again")
    assert summary("again")["state_digest"] == result["state_digest"]


def test_an_edited_copy_runs_from_another_folder(capsys):
    edited_copy(
        sign_script.__file__,
        ("    env_id: ", "    my_flag: int = 3\n    env_id: "),
        ("            seen = ", '            run.log({"mine": args.my_flag})\n            seen = '),
    )
    run_script("mine.py", "--env-id tiny_envs:Const-v0 --my-flag 4")
    (run,) = Path("runs").glob("mine__*")
    assert column(run, "mine") == [4]
    run_script(run / "mine.py", f"--evaluate {run}")
    assert '"mean": 10.0' in capsys.readouterr().out
    with pytest.raises(UsageError, match="--my-flag"):
        parse(f"--evaluate {run}", sign_script)


def test_default_folder_follows_the_learning_flags_alone():
    for flags in ["", "--log-interval 7", "--num-envs 2"]:
        sign_script.train(parse(flags, sign_script))
    assert len(list(Path("runs").iterdir())) == 2


def test_a_break_saves_the_newest_state_of_the_last_loop_and_no_older_one_is_held():
    def go_on(run, state, until):
        while run.keep_going(state):
            run.count_steps(1)
            state = state.replace(opt_state=np.array(run.step))
            if run.step == until:
                return state

    def first_phase(run):
        state = run.state(dqn_atari.init_state).replace(opt_state=np.array(0))
        first = weakref.ref(state)
        while run.keep_going(state) and run.step < 2:
            run.count_steps(1)
            state = state.replace(opt_state=np.array(run.step))
        assert first() is None
        return state

    with open_run(parse(f"{CONST} --eval-interval 0 --run-dir run"), dqn_atari.ALGORITHM) as run:
        last = go_on(run, first_phase(run), until=5)
    assert summary("run")["state_digest"] == serialize.digest(last)


def test_max_seconds_stops_the_run():
    run = train("--total-timesteps 1e9 --max-seconds 0.2", script=sign_script)
    assert not summary(run)["finished"]


def test_a_terminal_gets_a_bar_and_names_stay_text():
    controller, terminal = pty.openpty()
    flags = "--env-id tiny_envs:Const-v0 --total-timesteps 4000 --run-dir [red]run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERM", "xterm")
        process = start(flags, [sign_script.__file__], stdout=terminal)
    os.close(terminal)
    shown = b""
    with process, open(controller, "rb", buffering=0) as screen, suppress(OSError):
        while chunk := screen.read(4096):
            shown += chunk
    for text in ["━", "score 10.0", "steps/s", "left", "[red]run"]:
        assert text in shown.decode()


def test_the_speed_that_is_shown_counts_the_learning_between_bursts_of_steps():
    speed = Speed(now=0, step=500, readings=1)
    readings = [(10, 500), (20, 1500), (30, 1500), (50, 1500), (60, 2500), (70, 2600)]
    assert [speed.read(now, step) for now, step in readings] == [0, 50, 50, 50, 25, 10]


def test_profile_writes_a_trace():
    run = train(f"{CONST} --total-timesteps 120 --profile")
    (trace,) = run.glob("profile/**/*.xplane.pb")
    assert b"update" in trace.read_bytes()


def test_waiting_for_priorities_counts_as_the_updates_time(monkeypatch):
    phases, defer = [], Replay.defer_priorities

    class Unfinished:
        def block_until_ready(self):
            phases.append(timing._clock.get()._phase)

        def __array__(self, *_, **__):
            return np.ones(32)

    monkeypatch.setattr(Replay, "defer_priorities", lambda it, at, _: defer(it, at, Unfinished()))
    train(f"--env-id CartPole-v1 {TINY} --prioritized-replay --total-timesteps 200")
    assert set(phases) == {"updates"}


def test_clock_charges_the_innermost_phase(monkeypatch):
    ticks = iter([0, 1, 3, 7, 15, 31])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    clock = timing.Clock()
    with timing.on_clock(clock), timing.timed("evaluation"), timing.timed("saving"):
        pass
    spent = {phase: seconds for phase, seconds in clock.seconds().items() if seconds}
    assert spent == {"other": 1 + 16, "evaluation": 2 + 8, "saving": 4}


@pytest.mark.parametrize(
    ("phase", "flags", "remedy"),
    [
        ("updates", "", "--train-frequency"),
        ("environments", "", "--num-envs"),
        ("replay", "", "--no-compress-replay"),
        ("replay", "--no-compress-replay", "--train-frequency"),
    ],
)
def test_advice_names_a_flag_for_the_longest_phase(phase, flags, remedy):
    seconds = dict.fromkeys(timing.PHASES, 1) | {phase: 2}
    assert remedy in timing.advice(seconds, parse(flags), "envpool")


@pytest.mark.parametrize(
    ("seconds", "said"),
    [
        ({"updates": 2, "other": 1, "warm-up": 9}, "in updates: a larger --train-frequency"),
        ({"updates": 1, "other": 2}, "frugalrl.timed"),
        ({"updates": 1, "bonus": 2}, "cut the time in bonus."),
        ({"environments": 0.001, "warm-up": 9}, "the warm-up"),
    ],
)
def test_the_advice_is_about_the_longest_phase(seconds, said):
    assert said in timing.advice(seconds, parse(), "envpool")
