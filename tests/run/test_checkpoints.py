"""Checkpoints under kills, damage, full disks and failing runs."""

import itertools
import json
import os
import resource
import shutil
import time
from pathlib import Path

import jax
import pytest
import sign_script
from helpers import (
    TINY,
    checkpoints,
    contents,
    parse,
    rows,
    run_main,
    summary,
    train,
    train_until,
)

import dqn_atari
from frugalrl import UsageError, errors
from frugalrl.checkpoint import Checkpoints

FLAGS = (
    f"--env-id tiny_envs:Bandit-v0 {TINY} --buffer-size 40 --total-timesteps 200 "
    "--keep-checkpoints 2"
)


def test_a_kill_at_each_stage_of_a_save_and_of_a_restart(monkeypatch, capsys):
    """A copy of the folder, taken before each change to it, is what a kill there leaves."""
    digest = summary(train(FLAGS).rename("straight"))["state_digest"]
    for step in (80, 136):
        train_until(step, FLAGS)
    with Path("run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"global_step": 14')
    stages = []

    def after_a_copy(change):
        def changing(*args, **options):
            if (now := contents("run")) not in stages:
                stages.append(now)
            return change(*args, **options)

        return changing

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        train_until(184, FLAGS)
    assert len(stages) > 25
    args = parse(f"{FLAGS} --run-dir run")
    for stage in stages:
        shutil.rmtree("run")
        for path, content in stage.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        dqn_atari.train(args)
        assert summary("run")["state_digest"] == digest
        assert len(rows("run", "charts/episodic_return")) == 200
        assert not list(Path("run").rglob(".partial*"))
    out, err = capsys.readouterr()
    assert "damaged" not in err
    assert "from step 184" in out


def test_any_damage_to_the_newest_checkpoint_falls_back_to_the_one_before(capsys):
    digest = summary(train(FLAGS).rename("straight"))["state_digest"]
    older = contents(train_until(80, FLAGS) / "checkpoints")
    own_files = contents(train_until(136, FLAGS) / "checkpoints").keys() - older.keys()
    own_files -= {path for path in own_files if path.suffix == ".pickle" and path.stem != "0-0"}
    # The manifest, state, actor and best model; the environments' notes and one of their objects;
    # the replay's head, index and frames.
    assert len(own_files) == 9
    args = parse(f"{FLAGS} --run-dir run")
    Path("run").rename("whole")
    cut = [path for path in own_files if path.name in ("manifest.json", "state.npz")]
    cases = [*itertools.product(own_files, ["a bit", "all"]), *itertools.product(cut, ["half"])]
    for path, damage in cases:
        shutil.copytree("whole", "run")
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content[: len(content) // 2] if damage == "half" else content)
        if damage == "all":
            path.unlink()
        capsys.readouterr()
        dqn_atari.train(args)
        assert summary("run")["state_digest"] == digest
        out, err = capsys.readouterr()
        assert "step-136 is damaged" in err
        assert "Resuming from step 80" in out
        shutil.rmtree("run")


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_changes():
    for step in (80, 136):
        train_until(step, FLAGS)
    manifest = checkpoints("run")[0].path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(UsageError, match=r"format version 3.*newer FrugalRL"):
        train(FLAGS)
    for checkpoint in checkpoints("run"):
        (checkpoint.path / "manifest.json").write_text("[]")
    before = contents("run")
    with pytest.raises(UsageError, match="no checkpoint"):
        train(FLAGS)
    assert contents("run") == before


def test_only_the_kept_checkpoints_and_their_files_stay():
    run = train(f"{FLAGS} --checkpoint-seconds 0 --keep-checkpoints 3")
    assert [checkpoint.step for checkpoint in checkpoints(run)] == [200, 192, 184]
    needed = {name for c in checkpoints(run) for name in c.manifest()["shared_files"]}
    assert {f"replay/{path.name}" for path in run.glob("checkpoints/replay/*")} == needed
    assert len(needed) < 25  # of the 50 that were written


def test_slow_saves_come_less_often_by_default(monkeypatch):
    monkeypatch.setattr("frugalrl.run.SAVE_SECONDS", 0)
    save = Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", lambda *a: time.sleep(0.5) or save(*a))
    assert [checkpoint.step for checkpoint in checkpoints(train(FLAGS))] == [200, 0]


def test_a_disk_with_no_room_leaves_the_last_checkpoint_whole():
    flags = f"{FLAGS} --mlp-sizes 256 256"
    before = contents(train_until(80, flags) / "checkpoints")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))  # less than the state
    try:
        with pytest.raises(OSError, match="too large") as failure:
            train(flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "no room to write in run" in errors.explanation(failure.value)
    assert contents("run/checkpoints") == before
    assert summary(train(flags))["finished"]
    assert len(rows("run", "charts/episodic_return")) == 200


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "ConnectionError: the game has gone"), ("obs", "NaN"), ("reward", "NaN")],
)
def test_a_failing_environment_stops_the_run_with_a_message(fault, message, capsys):
    flags = "--env-id tiny_envs:Faulty-v0 --num-envs 8 --eval-episodes 0 --total-timesteps 800"
    train_until(80, flags, script=sign_script)
    Path("fault").write_text(fault)
    with pytest.raises(SystemExit, match="1"):
        run_main(sign_script, f"{flags} --run-dir run")
    stderr = capsys.readouterr().err
    assert stderr.startswith("error: the environment")
    assert message in stderr
    assert "step 472 is whole" in stderr  # the last before the fault
    assert "Traceback" not in stderr
    assert "Traceback" in Path("run/traceback.txt").read_text()
    Path("fault").unlink()
    assert summary(train(flags, script=sign_script))["finished"]


def test_a_loss_that_is_not_finite_stops_the_run_and_saves_nothing():
    with pytest.raises(FloatingPointError, match="losses/") as failure:
        train(f"{FLAGS} --learning-rate 1e30 --loss mse")
    assert errors.explanation(failure.value)
    assert not summary("run")["finished"]
    assert not Path("run/best_model.npz").exists()
    assert not checkpoints("run")


@pytest.mark.parametrize("part", ["model", "target_params"])
def test_a_state_that_turns_nan_before_any_loss_shows_it_is_not_saved(part, monkeypatch):
    def spoil(args, state, moves):
        return state.replace(
            **{part: jax.tree.map(lambda x: x * float("nan"), getattr(state, part))}
        )

    flags = f"{FLAGS} --target-network-frequency 200"
    run = train_until(80, flags)
    before = contents(run / "checkpoints"), (run / "best_model.npz").read_bytes()
    monkeypatch.setattr(dqn_atari, "update_target", spoil)
    with pytest.raises(FloatingPointError, match="is not finite at step 200"):
        train(flags)
    assert contents(run / "checkpoints") == before[0]
    assert ((run / "best_model.npz").read_bytes() == before[1]) == (part == "model")
