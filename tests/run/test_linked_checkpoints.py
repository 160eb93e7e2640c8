"""A run removes only what it wrote, whoever else uses its checkpoints' folders."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import TINY, checkpoints, contents, summary, train, train_until

from frugalrl import UsageError
from frugalrl.checkpoint import Checkpoints, _checksum_of_json
from frugalrl.replay_disk import Disk

FLAGS = (
    f"--env-id tiny_envs:Bandit-v0 {TINY} --buffer-size 40 --total-timesteps 200 "
    "--keep-checkpoints 1 --eval-episodes 0"
)
each_folder = pytest.mark.parametrize("folder", ["checkpoints/replay", "checkpoints"])


def move_and_link(folder, target="far"):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    shutil.rmtree(folder)
    Path(folder).symlink_to(Path(target).resolve())


def save(run, step):
    """A checkpoint with one new replay file, which also needs the last one's newest."""
    kept = Checkpoints(Path(run, "checkpoints"))
    replay = Disk(kept.root / "replay", [])
    kept.root.mkdir(parents=True, exist_ok=True)
    earlier = [name for c in kept.candidates(None)[:1] for name in c.manifest()["shared_files"]]
    needed = [(kept.root / name).resolve() for name in earlier[-1:]]

    def fill(_):
        replay.write_rows(range(1), lambda _: b"rows")
        return needed + replay.keep([])

    kept.save(step, {}, fill)
    kept.prune(1, ["replay"])


def as_saved_by_an_earlier_version(run):
    for checkpoint in checkpoints(run):
        manifest = checkpoint.manifest()
        del manifest["run_dir"], manifest["inherited_files"]
        manifest["checksum"] = _checksum_of_json(manifest)
        (checkpoint.path / "manifest.json").write_text(json.dumps(manifest))


def test_two_runs_whose_replays_link_to_one_folder_both_stay_whole():
    flags = {"a": FLAGS, "b": f"{FLAGS} --seed 2"}
    for run in flags:
        train_until(80, flags[run], run)
        move_and_link(f"{run}/checkpoints/replay")
        train_until(120, flags[run], run)
    for run in flags:
        assert summary(train(flags[run], run))["finished"]
    needed = []
    for run in flags:
        checkpoints(run)[0].verify()
        needed += checkpoints(run)[0].manifest()["shared_files"]
    assert sorted(os.listdir("far")) == sorted(Path(name).name for name in needed)


@each_folder
def test_a_copy_that_shares_a_link_is_refused_and_the_original_goes_on(folder):
    move_and_link(train_until(80, FLAGS) / folder)
    shutil.copytree("run", "copy", symlinks=True)
    before = contents(".")
    with pytest.raises(UsageError, match=r"also the folder of the run in .*/run,"):
        train(FLAGS, "copy")
    assert contents(".") == before
    shutil.copytree("run", "whole-copy")
    for run in ("run", "whole-copy"):
        assert summary(train(FLAGS, run))["finished"]


@each_folder
def test_a_link_into_another_run_is_refused(folder):
    save("a", 1)
    save("b", 2)
    move_and_link(f"b/{folder}", f"a/{folder}")
    with pytest.raises(UsageError, match=r"also the folder of the run in .*/a,"):
        save("b", 3)


@each_folder
@pytest.mark.parametrize("why", ["moved", "stored"])
def test_a_copy_that_cannot_find_its_original_leaves_it_whole(folder, why):
    save("run", 1)
    move_and_link(f"run/{folder}")
    if why == "stored":
        as_saved_by_an_earlier_version("run")
    shutil.copytree("run", "copy", symlinks=True)
    (original,) = checkpoints(Path("run").rename("original"))
    for step in range(2, 7):
        save("copy", step)
    original.verify()
    assert len(os.listdir("copy/checkpoints/replay")) == 1 + 2  # the original's, and its own


def test_the_users_own_files_stay():
    save("run", 1)
    root = Path("run/checkpoints")
    names = ["replay/notes.txt", "replay/old/a.bin", ".partial-mine/a", "000001-step-1/plot.png"]
    for name in [*names, "0-step-0/by_hand.npz"]:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("mine")
    for step in (2, 3):
        save("run", step)
    assert list(contents(root).values()).count(b"mine") == 5
    assert [checkpoint.step for checkpoint in checkpoints("run")] == [3]


@pytest.mark.parametrize("linked", [None, "checkpoints", "checkpoints/replay"])
def test_what_a_killed_save_left_is_removed(linked, monkeypatch):
    save("run", 1)
    if linked:
        move_and_link(f"run/{linked}")
    kept = Checkpoints(Path("run/checkpoints"))
    before = sorted(os.listdir(kept.root)), contents(kept.root / "replay")

    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", killed)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        save("run", 2)
    (half_written := kept.root / "replay/.partial-0123456789abcdef.bin").touch()
    os.utime(half_written, (0, 0))
    kept.prune(None, ["replay"])
    assert (sorted(os.listdir(kept.root)), contents(kept.root / "replay")) == before


def test_a_file_that_another_run_is_writing_stays():
    save("run", 1)
    move_and_link("run/checkpoints/replay")
    (half_written := Path("far/.partial-0123456789abcdef.bin")).touch()
    save("run", 2)
    assert half_written.exists()
