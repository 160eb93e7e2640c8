"""The replay's files. test_replay_model.py checks their contents against a list."""

import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import contents

from frugalrl import replay_disk
from replay import BlockFrames, Replay


def noise(index, shape):
    return np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8)


def fill(replay, times, shape=(8, 8), stream=0):
    for step in times:
        obs, next_obs = noise(step, shape), noise(step + 1, shape)
        replay.add([obs], [step], [step], [next_obs], [False], [False], [stream])


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir())


@pytest.mark.parametrize("compress", [True, False])
def test_a_save_writes_only_what_is_new(compress):
    replay = Replay(5000, (8, 8), np.uint8, compress=compress)
    replay.keep_in("files")
    fill(replay, range(2000))
    replay.save("first")
    before, size = contents("files"), size_of("files")
    fill(replay, range(2000, 2100))
    replay.save("second")
    assert before.items() < contents("files").items()
    assert size_of("files") - size + Path("second").stat().st_size < size / 8
    replay.load("first")
    assert replay.sample(500).actions.max() < len(replay) == 2000


@pytest.mark.parametrize("alpha", [0, 0.7])
def test_a_loaded_replay_draws_what_the_saved_one_would(alpha):
    saved, loaded = (Replay(100, (8, 8), np.uint8, alpha=alpha, seed=seed) for seed in (1, 2))
    for step in range(150):
        fill(saved, [step])
        saved.defer_priorities(saved.sample(4).indices, np.arange(4.0) * step)
    saved.save("a/replay.npz")
    Path("a").rename("moved")
    loaded.load("moved/replay.npz")
    Path("a").symlink_to("moved")
    for step in range(200, 230):
        for replay in (saved, loaded):
            fill(replay, [step])
        np.testing.assert_equal(saved.sample(16, n_step=3), loaded.sample(16, n_step=3))


def test_deferred_priorities_count_from_the_next_add():
    replay = Replay(10, (8, 8), np.uint8, alpha=1, seed=0)
    fill(replay, range(2))
    replay.defer_priorities([0], [1e9])
    assert np.bincount(replay.sample(100).indices).tolist() == [50, 50]
    fill(replay, [2])
    assert set(replay.sample(100).indices) == {0}


@pytest.mark.parametrize("loader_has_a_disk", [True, False])
def test_damage_and_other_replays_are_refused_before_any_change(loader_has_a_disk):
    replay = Replay(100, (8, 8), np.uint8)
    replay.keep_in("files")
    fill(replay, range(50))
    needed = replay.save("replay.npz")
    assert len(needed) == 2
    if not loader_has_a_disk:
        (replay := replay.alike(100)).load("replay.npz")
    with pytest.raises(ValueError, match="holds 100 transitions"):
        Replay(200, (8, 8), np.uint8).load("replay.npz")
    fill(replay, range(50, 60))
    for path in needed:
        whole = path.read_bytes()
        path.write_bytes(whole[:99] + bytes([whole[99] ^ 1]) + whole[100:])
        with pytest.raises(ValueError, match="checksum"):
            replay.load("replay.npz")
        path.write_bytes(whole)
    assert len(replay) == 60


def test_a_newer_format_is_refused(monkeypatch):
    replay = Replay(10, ())
    with monkeypatch.context() as patch:
        patch.setattr("replay.FORMAT_VERSION", 3)
        replay.save("replay.npz")
    with pytest.raises(ValueError, match="newer"):
        replay.load("replay.npz")


def test_streams_that_have_left_hold_nothing_once_overwritten():
    replay = Replay(50, (8, 8), np.uint8)
    sizes = []
    for stream in range(40):
        fill(replay, range(25), stream=stream)
        sizes.append(replay.nbytes)
    assert max(sizes[20:]) <= max(sizes[:10])


@pytest.mark.parametrize("compress", [True, False])
def test_frames_leave_the_memory_and_overwritten_ones_leave_the_disk(compress, monkeypatch):
    monkeypatch.setattr("replay.SPILL_BYTES", 2**21)
    monkeypatch.setattr(replay_disk, "RESIDENT_BYTES", 2**23)
    shape, capacity = (300, 400), 1000  # 120 MB
    replay = Replay(capacity, shape, np.uint8, compress=compress, seed=0)
    replay.keep_in("files")
    before = psutil.Process().memory_info().rss
    for start in range(0, 2 * capacity, 20):
        fill(replay, range(start, start + 20), shape)
        waiting = replay.prefetch(16)
        assert all(
            (noise(t, shape) == obs).all() for obs, t in zip(*waiting.result()[:2], strict=True)
        )
    assert psutil.Process().memory_info().rss - before < 30e6
    assert size_of("files") == pytest.approx(120e6, rel=0.05)
    assert replay.forecast(capacity) == pytest.approx((2**21, 120e6), rel=0.03)


def test_a_file_outlives_a_slow_read_on_another_thread(monkeypatch):
    monkeypatch.setattr("replay.SPILL_BYTES", 1)
    shape, decode = (8, 8), BlockFrames.decode
    replay = Replay(48, shape, np.uint8, seed=0)
    replay.keep_in("files")
    fill(replay, range(48), shape)
    needed = set(Path("files").iterdir())
    monkeypatch.setattr(BlockFrames, "decode", lambda *given: time.sleep(0.05) or decode(*given))
    slow = replay.prefetch(64)
    fill(replay, range(48, 144), shape)
    assert needed
    assert not needed & set(Path("files").iterdir())
    assert all((noise(t, shape) == obs).all() for obs, t in zip(*slow.result()[:2], strict=True))


@pytest.mark.parametrize("compress", [True, False])
def test_a_save_with_no_disk_is_one_file_that_a_replay_with_a_disk_goes_on_from(compress):
    saved, loaded = (Replay(100, (8, 8), np.uint8, compress=compress, seed=0) for _ in range(2))
    fill(saved, range(130))
    assert saved.save("a/replay.npz") == []
    assert list(Path("a").iterdir()) == [Path("a/replay.npz")]
    loaded.keep_in("files")
    fill(loaded, range(500, 530))
    loaded.save("earlier.npz")
    for path in ("a/replay.npz", "again.npz"):
        loaded.load(path)
        loaded.continue_episodes()
        loaded.save("again.npz")
    for replay in (saved, loaded):
        fill(replay, range(130, 150))
    np.testing.assert_equal(saved.sample(300, n_step=3), loaded.sample(300, n_step=3))
