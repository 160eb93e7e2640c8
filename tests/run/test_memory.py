"""The memory plan."""

import re
from pathlib import Path

import pytest
import sign_script
from helpers import CATCH, contents, parse, summary, train

import dqn_atari
from frugalrl import UsageError, devices, memory, system
from frugalrl.algorithm import build_envs

LARGE = "--env-id tiny_envs:LargeScreen-v0 --num-envs 1"


def plan(flags):
    args = parse(flags)
    with build_envs(dqn_atari.make_envs, args, 1, args.seed) as envs:
        planner = memory.Planner(dqn_atari.ALGORITHM, [envs], Path("run"), is_for_a_cluster=False)
        return planner.plan(args, envs.describe()).items


def test_a_dry_run_prints_the_settings_and_the_plan_and_writes_nothing(capsys, tmp_path):
    train("--env-id PongNoFrameskip-v4 --gamma 0.5 --dry-run")
    out = capsys.readouterr().out
    assert "--gamma 0.5\n" in out
    assert 60 < int(re.search(r"replay of 1,000,000 at (\d+) bytes", out)[1]) < 130
    assert not list(tmp_path.iterdir())


def test_an_environment_that_allows_one_instance_still_trains(capsys):
    run = train("--env-id tiny_envs:Single-v0 --eval-interval 0", script=sign_script)
    assert summary(run)["finished"]
    assert capsys.readouterr().err == ""


def test_sizes_worked_out_by_hand():
    items = plan(
        "--env-id CartPole-v1 --mlp-sizes 10 --no-layer-norm --no-dueling --batch-size 100 "
        "--anneal-steps 0"
    )
    sizes = {item.name: item.size for item in items}
    weights = 4 * 10 + 10 + 10 * 2 + 2
    assert sizes["target_params"] == 4 * weights
    assert sizes["opt_state"] == 4 * (2 * weights + 1)
    assert sizes["batch"] == 100 * (4 * (2 * 4 + 4) + 8)  # indices have 64 bits


@pytest.mark.parametrize(
    ("task", "least", "most"),
    [("--env-id PongNoFrameskip-v4 --frame-size 42", 0.8, 1.2), (CATCH, 1, 3)],
    ids=["a library's task", "the user's, which is not stepped for it"],
)
@pytest.mark.slow
def test_the_forecast_of_the_replay_comes_true(task, least, most):
    network = "--conv-channels 1 --conv-kernels 8 --conv-strides 8 --hidden-sizes 4"
    flags = f"{task} {network} --total-timesteps 4000 --learning-starts 1e4 --eval-interval 0"
    (forecast,) = [i.size for i in plan(flags) if (i.place, i.cause) == ("disk", "replay")]
    written = sum(map(len, contents(train(flags) / "checkpoints/replay").values()))
    assert least < forecast / written < most


@pytest.mark.parametrize(
    ("flags", "device", "named"),
    [
        (
            f"{LARGE} --no-compress-replay --buffer-size 32000",
            None,
            ["disk", "--buffer-size", "--frame-size 84 84"],
        ),
        (
            "--env-id CartPole-v1 --buffer-size 1e9 --total-timesteps 1e9",
            None,
            ["RAM", "--buffer-size"],
        ),
        ("--env-id CartPole-v1 --mlp-sizes 1e6 1e6", None, ["RAM", "--mlp-sizes"]),
        ("--env-id CartPole-v1 --batch-size 1e7", None, ["RAM", "--batch-size"]),
        (f"{LARGE} --buffer-size 100", 3e8, ["device memory", "--frame-size 84 84"]),
    ],
)
def test_what_cannot_fit_is_refused_with_flags_that_do(flags, device, named, monkeypatch, tmp_path):
    monkeypatch.setattr(system, "free_memory", lambda: (2e9, "free RAM"))
    monkeypatch.setattr(system, "free_disk", lambda path: 10e9)
    monkeypatch.setattr(devices, "free_device_memory", lambda: device)
    with pytest.raises(UsageError) as refusal:
        train(flags)
    assert all(words in str(refusal.value) for words in named)
    assert not list(tmp_path.iterdir())
    for remedy in re.findall("It would fit with (.*)", str(refusal.value)):
        train(f"{flags} {remedy} --dry-run")


def test_the_replay_takes_no_room_on_the_device_and_little_in_ram(monkeypatch):
    monkeypatch.setattr(devices, "free_device_memory", lambda: 6e9)
    items = plan(f"{LARGE} --no-compress-replay --buffer-size 32000")
    replay = {item.place: item.size for item in items if item.cause == "replay"}
    assert replay.keys() == {"RAM", "disk"}
    assert replay["RAM"] < 50e6
    assert replay["disk"] == pytest.approx(32000 * 162 * 288 * 3 * 4, rel=0.05)


@pytest.mark.parametrize(
    ("membership", "mount", "limit", "stat", "unlimited"),
    [
        ("0::/job/step", "", "memory.max", "anon 300\nfile 5000\nshmem 20\n", "max"),
        (
            "3:cpu:/\n4:memory:/job/step",
            "memory",
            "memory.limit_in_bytes",
            "total_cache 5000\ntotal_rss 320\n",
            2**63,
        ),
    ],
)
def test_a_limit_on_an_enclosing_group_counts(membership, mount, limit, stat, unlimited, tmp_path):
    Path("proc/self").mkdir(parents=True)
    Path("proc/self/cgroup").write_text(membership + "\n")
    for group, value in [("job", 1000), ("job/step", unlimited)]:
        (folder := Path("sys/fs/cgroup", mount, group)).mkdir(parents=True)
        (folder / limit).write_text(f"{value}\n")
        (folder / "memory.stat").write_text(stat)
    assert min(system.room_in_cgroups(tmp_path)) == 680
