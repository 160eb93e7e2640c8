"""Run folders that people or machines have changed, and machines with less than usual."""

import errno
import fcntl
import json
import os
import re
import resource
import shutil
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import sign_script
from helpers import (
    TINY,
    checkpoints,
    column,
    contents,
    evaluate,
    parse,
    run_main,
    summary,
    train,
    train_until,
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
from frugalrl import UsageError, devices, system
from frugalrl.report.read import read_all
from replay import Replay

FLAGS = f"--env-id tiny_envs:Bandit-v0 {TINY} --buffer-size 40 --total-timesteps 200"


def test_a_run_whose_checkpoints_were_removed_is_not_started_again():
    for checkpoint in list((train(FLAGS) / "checkpoints").iterdir()):
        shutil.rmtree(checkpoint)
    before = contents("run")
    train(FLAGS)  # it is finished
    with pytest.raises(UsageError, match="has no checkpoints, so it cannot be continued"):
        train(f"{FLAGS} --total-timesteps 400")
    assert contents("run") == before

    Path("run/summary.json").unlink()  # now it looks as if it was killed before its first save
    train(FLAGS)
    assert Path("run/metrics_abandoned_1.jsonl").read_bytes() == before[Path("run/metrics.jsonl")]


@pytest.mark.parametrize("kept_bytes", [None, 0, 1000])
def test_metrics_that_are_cut_or_missing_give_a_warning_and_a_readable_file(kept_bytes, capsys):
    metrics = train_until(80, FLAGS) / "metrics.jsonl"
    metrics.unlink() if kept_bytes is None else os.truncate(metrics, kept_bytes)
    whole_rows = metrics.read_text().count("\n") if kept_bytes else 0
    run = train(FLAGS)
    assert capsys.readouterr().err.count("metrics.jsonl has lost rows") == 1
    assert len(column(run, "charts/episodic_return")) == whole_rows + 120
    assert read_all([run])[1] == []


@pytest.mark.parametrize("content", ["{}", "[]", "", '{"global_step": "8", "finished": true}'])
def test_a_damaged_summary_is_written_anew(content):
    digest = summary(train(FLAGS))["state_digest"]
    Path("run/summary.json").write_text(content)
    assert read_all([Path("run")])[0][0].steps == 200
    assert summary(train(FLAGS))["state_digest"] == digest


def test_the_replay_may_move_to_another_disk_and_back():
    digest = summary(train(FLAGS).rename("straight"))["state_digest"]
    replay = train_until(80, f"{FLAGS} --keep-checkpoints 1") / "checkpoints/replay"
    replay.symlink_to(replay.rename("far").resolve())
    Path("far/notes.txt").write_text("mine")
    train_until(160, FLAGS)
    assert Path("far/notes.txt").exists()
    assert len(os.listdir("far")) == len(checkpoints("run")[0].manifest()["shared_files"]) + 1
    replay.unlink()
    with pytest.raises(UsageError, match="Nothing was changed"):
        train(FLAGS)
    Path("far").rename(replay)
    assert summary(train(FLAGS))["state_digest"] == digest


def test_a_video_in_a_read_only_folder_gets_a_message(monkeypatch, capsys):
    """The tests may run as root, whom no permission stops."""
    train("--env-id tiny_envs:Catch-v0 --eval-episodes 0", script=sign_script)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="cannot write in run"):
        patch.setattr(os, "access", lambda path, mode: False)
        evaluate("--evaluate run --eval-episodes 1 --capture-video", sign_script)

    def refusing(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "mkdir", refusing)
    with pytest.raises(SystemExit, match="1"):
        run_main(sign_script, "--evaluate run --eval-episodes 1 --capture-video")
    assert "error: cannot use run/videos: Read-only" in capsys.readouterr().err


def test_the_advice_on_a_smaller_machine_can_be_followed(monkeypatch):
    flags = f"{FLAGS} --buffer-size 1e7 --total-timesteps 1e7"
    train_until(8, flags)
    with monkeypatch.context() as patch:
        patch.setattr(system, "free_memory", lambda: (3e8, "free RAM"))
        with pytest.raises(UsageError, match="larger machine") as refusal:
            train(flags)
        assert "It would fit" not in str(refusal.value)
        (remedy,) = re.findall("another --run-dir, would fit with (.*)", str(refusal.value))
        train_until(8, f"{flags} {remedy}", "another")

    flags = f"{FLAGS} --keep-checkpoints 1e6"
    train_until(8, f"{FLAGS}", "many")
    monkeypatch.setattr(system, "free_disk", lambda path: 1e6)
    with pytest.raises(UsageError, match="It would fit with --keep-checkpoints 1"):
        train(flags, "many")
    assert summary(train(f"{flags} --keep-checkpoints 1", "many"))["finished"]


def test_compiled_code_that_a_full_disk_cut_short_is_removed(monkeypatch, request):
    request.addfinalizer(
        partial(
            jax.config.update,
            "jax_compilation_cache_dir",
            jax.config.values["jax_compilation_cache_dir"],
        )
    )
    jax.config.update("jax_compilation_cache_dir", None)
    monkeypatch.setenv("XDG_CACHE_HOME", os.getcwd())
    Path("frugalrl").mkdir()
    for size in (0, 4096, 5000):
        Path(f"frugalrl/jit_update-{size}-cache").write_bytes(bytes(size))
    devices.keep_compilations()
    assert os.listdir("frugalrl") == ["jit_update-5000-cache"]


def test_other_versions_are_named_once_and_both_are_kept(capsys):
    path = train_until(80, FLAGS) / "config.json"
    config = json.loads(path.read_text())
    now, then = config["versions"], config["versions"] | {"jax": "0.0.1"}
    path.write_text(json.dumps(config | {"versions": then}))
    train_until(160, FLAGS)
    train(FLAGS)
    assert capsys.readouterr().err.count(f"jax {jax.__version__} (it had 0.0.1)") == 1
    config = json.loads(path.read_text())
    assert (config["versions"], config["earlier_versions"]) == (now, [then])


def test_a_limit_on_memory_with_no_counters_still_counts(monkeypatch, tmp_path):
    Path("proc/self").mkdir(parents=True)
    Path("proc/self/cgroup").write_text("4:memory:/\n")
    Path("sys/fs/cgroup/memory").mkdir(parents=True)
    Path("sys/fs/cgroup/memory/memory.limit_in_bytes").write_text(f"{10**12}\n")
    monkeypatch.setattr(system.room_in_cgroups, "__defaults__", (tmp_path,))
    (room,) = system.room_in_cgroups()
    assert 0.9e12 < room < 1e12
    assert summary(train(FLAGS))["finished"]


def test_a_replay_of_more_files_than_may_be_open():
    def make():
        return Replay(10_000, (2, 2), np.int32, seed=0)

    replay, limits = make(), resource.getrlimit(resource.RLIMIT_NOFILE)
    replay.keep_in("files")
    for first in range(0, 300 * 12, 12):
        frames = np.arange(first, first + 13)[:, None, None] * np.ones((2, 2), np.int32)
        ended = np.zeros(12, bool)
        replay.add(frames[:-1], range(first, first + 12), ended, frames[1:], ended, ended, [0] * 12)
        replay.disk.spill()
    replay.save("save.npz")
    assert len(os.listdir("files")) > 300
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        (replay := make()).keep_in("files")
        replay.load("save.npz")
        batch = replay.sample(5000)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert batch.obs[:, 0, 0].tolist() == batch.actions.tolist()


def test_a_disk_with_no_locks_gets_a_warning(monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    train_until(80, FLAGS)
    assert summary(train(FLAGS))["finished"]
    assert capsys.readouterr().err.count("run cannot be locked") == 2


@pytest.mark.parametrize(
    "script", [dqn, rainbow_atari, a3c, ppo, ppo_continuous, ddpg, td3, td7, sac, sbeed]
)
def test_an_absurd_size_is_refused_by_its_name(script):
    absurd = {
        "batch_size": "1e12",
        "n_step": "1e9",
        "update_epochs": "1e10",
        "eval_episodes": "1e12",
        "hidden_sizes": "1e12",
        "num_steps": "1e12",
        "updates_per_step": "1e12",
        "policy_frequency": "1e12",
    }
    for name in absurd.keys() & vars(script.Args()).keys():
        flag = "--" + name.replace("_", "-")
        with pytest.raises(UsageError, match=f"{flag} must be"):
            parse(f"{flag} {absurd[name]}", script)


def test_sizes_that_are_absurd_only_together_are_refused_too(monkeypatch):
    monkeypatch.setattr(system, "free_memory", lambda: (1e9, "free RAM"))
    with pytest.raises(UsageError, match="--num-steps"):
        parse("--num-steps 1e9", ppo_continuous)
    with pytest.raises(UsageError, match=r"(?s)n-step windows.*--batch-size"):
        train(f"{FLAGS} --n-step 1e5 --batch-size 1e4 --total-timesteps 1")
    with pytest.raises(UsageError, match=r"--num-envs 64 in each of 64 workers \(--num-workers"):
        flags = "--env-id tiny_envs:LargeScreen-v0 --num-workers 64 --num-envs 64"
        train(f"{flags} --total-timesteps 1", script=a3c)
