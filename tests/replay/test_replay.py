import tracemalloc

import lz4.block
import numpy as np
import pytest

from frugalrl import make_envs
from replay import BlockFrames, Replay, _SumTree


def add_one(replay, obs, reward, next_obs, terminated=False, truncated=False, stream=0):
    replay.add([obs], [0], [reward], [next_obs], [terminated], [truncated], [stream])


def numbered(count, capacity=None, **options):
    replay = Replay(capacity or count, (), seed=0, **options)
    for number in range(count):
        add_one(replay, number, 0, number + 1)
    return replay


def test_time_limit_keeps_the_true_last_observation():
    replay = Replay(10, (), seed=0)
    for obs, next_obs in [(1, 2), (2, 3), (3, 4), (100, 101)]:
        add_one(replay, obs, 0, next_obs, truncated=obs == 3)
    batch = replay.sample(200, gamma=0.5)
    assert set(zip(batch.obs, batch.next_obs, strict=True)) == {(1, 2), (2, 3), (3, 4), (100, 101)}
    assert (batch.discounts == 0.5).all()


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.125), (True, 0)])
def test_window_stops_at_the_episode_end_and_stays_in_its_stream(terminated, discount):
    replay = Replay(100, (), seed=0)
    for time in range(1, 7):
        ends = time == 3
        replay.add(
            [time, 50 + time],
            [0, 0],
            [time, 1000],
            [time + 1, 51 + time],
            [ends and terminated, False],
            [ends and not terminated, False],
        )
    batch = replay.sample(500, n_step=5, gamma=0.5)
    first = batch.obs == 1
    assert set(batch.rewards[first]) == {2.75}
    assert set(batch.discounts[first]) == {discount}
    assert set(batch.next_obs[first]) == {4}


@pytest.mark.parametrize("source", ["pong", "noise"])
def test_memory_is_flat_once_full_and_frames_come_back_exact(source):
    capacity, streams, period = 10_000, 4, 250
    if source == "pong":
        with make_envs("Pong-v5", streams, 0) as envs:
            frames = np.array([envs.step([t % 6] * streams).obs[:, -1] for t in range(period)])
    else:
        frames = np.random.default_rng(0).integers(256, size=(period, streams, 24, 24), dtype="u1")
    stacks = frames[(np.arange(period)[:, None] + np.arange(4)) % period].swapaxes(1, 2).copy()
    replay = Replay(capacity, stacks.shape[2:], np.uint8, stacked=True, seed=0)
    zeros, sizes = np.zeros(streams, int), []
    for time in range((capacity * 4) // streams):
        replay.add(stacks[time % period], zeros, zeros, stacks[(time + 1) % period], zeros, zeros)
        if (time + 1) * streams % capacity == 0:
            sizes.append(replay.nbytes)
            batch = replay.sample(256)
            times, rows = np.divmod(batch.indices, streams)
            assert np.array_equal(batch.obs, stacks[times % period, rows])
            assert np.array_equal(batch.next_obs, stacks[(times + 1) % period, rows])
    blocks_being_filled = streams * 12 * frames[0, 0].nbytes
    assert max(sizes) < 1.01 * min(sizes) + blocks_being_filled
    assert max(sizes) / capacity < (200 if source == "pong" else 24 * 24 + 40)


@pytest.mark.parametrize("compress", [True, False])
def test_nbytes_is_what_python_has_allocated(compress):
    frames = np.random.default_rng(0).integers(2, size=(6001, 1, 12, 12), dtype="u1")
    numbered(1, alpha=1)  # so that first-use imports are not counted
    tracemalloc.start()
    replay = Replay(4000, (12, 12), np.uint8, compress=compress, alpha=0.5)
    for time in range(6000):
        replay.add(frames[time], [0], [0], frames[time + 1], [False], [False])
    nbytes = replay.nbytes  # which waits for the last compression
    allocated, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert nbytes == pytest.approx(allocated, abs=30_000)  # for the objects and the threads


def test_a_stack_that_continues_over_a_lost_life_is_not_stored_again():
    def size(lost_lives):
        replay = Replay(1000, (4, 100), np.int32, stacked=True)
        stacks = (np.arange(3000)[:, None] + np.arange(4))[..., None].repeat(100, axis=2)
        for time in range(0, 2000, 2) if lost_lives else range(1000):
            add_one(replay, stacks[time], 0, stacks[time + 1], terminated=lost_lives)
        return replay.nbytes / 1000 / 400

    assert 1 < size(lost_lives=False) < 1.2
    assert 2 < size(lost_lives=True) < 2.3


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3,), "f8"), ((5, 7), "f2"), ((2, 3, 4), "?"), ((6, 6), ">i2"), ((162, 288, 3), "u1")],
)
def test_any_shape_and_dtype_comes_back_bit_for_bit(shape, dtype):
    obs = np.random.default_rng(0).uniform(0, 100, size=(31, *shape)).astype(dtype)
    if obs.dtype.kind == "f":
        obs.flat[:3] = np.nan, -0.0, np.inf
    replay = Replay(20, shape, dtype, action_shape=(2,), action_dtype=np.float32, seed=0)
    for time in range(30):
        replay.add(obs[time][None], [[time, 0.5]], [0], obs[time + 1][None], [False], [False])
        batch = replay.sample(8)
        assert batch.obs.dtype == dtype
        assert batch.obs.tobytes() == obs[batch.indices].tobytes()
        assert batch.next_obs.tobytes() == obs[batch.indices + 1].tobytes()
        assert batch.actions.tolist() == [[index, 0.5] for index in batch.indices]


@pytest.mark.parametrize("size", [1, 23, 7056, 65_535, 65_536])
def test_stacks_come_back_exact_from_noisy_blank_and_unfinished_blocks(size):
    frames = np.random.default_rng(size).integers(256, size=(66, size), dtype="u1")
    frames[24:36], frames[36:48] = 0, frames[36]  # between noise; the last block is being filled
    stacks = frames[np.arange(65)[:, None] + np.arange(2)]
    replay = Replay(64, (2, size), np.uint8, stacked=True, compress=True, seed=0)
    for time in range(64):
        add_one(replay, stacks[time], 0, stacks[time + 1])
    for future in [replay.prefetch(count, n_step=3) for count in (1, 45, 100, 45)]:
        batch = future.result()
        assert np.array_equal(batch.obs, stacks[batch.indices])
        assert np.array_equal(batch.next_obs, stacks[np.minimum(batch.indices + 3, 64)])
    sequences = replay.sample_sequences(45, 5)
    assert np.array_equal(
        sequences.obs, stacks[np.minimum(sequences.indices[:, None] + range(6), 64)]
    )


def test_another_codec_is_read_through_decode(monkeypatch):
    monkeypatch.setattr(BlockFrames, "encode", lambda _, plain: bytes(plain[::-1]))
    monkeypatch.setattr(BlockFrames, "decode", lambda _, x: x[::-1] if type(x) is bytes else x)
    batch = numbered(50, compress=True).sample(64)
    assert np.array_equal(batch.obs, batch.indices)


def test_a_damaged_block_is_an_error_and_never_a_batch():
    replay = numbered(50, compress=True)
    replay.frames[()].finish_compressing()
    blocks = replay.frames[()].blocks
    blocks[:] = [block[:-3] for block in blocks]
    with pytest.raises(lz4.block.LZ4BlockError):
        replay.sample(64)


@pytest.mark.parametrize("compress", [True, False])
def test_prefetch_gives_what_sample_would_though_the_ring_wraps_meanwhile(compress):
    waiting, prefetching = (numbered(50, compress=compress) for _ in range(2))
    expected = waiting.sample(64, n_step=3)
    finish_late = prefetching._draw_batch(64, 3, 0.99, 1.0)
    future, also_expected = prefetching.prefetch(64, n_step=3), waiting.sample(64, n_step=3)
    for number in range(1000, 1200):
        add_one(prefetching, number, 1, number + 1)
    np.testing.assert_equal(finish_late(), expected)
    np.testing.assert_equal(future.result(), also_expected)


def test_priorities_set_the_shares_and_the_weights():
    replay = numbered(3, alpha=1)
    replay.update_priorities([0, 1, 2], [1, 1, 2])
    batch = replay.sample(4000, beta=0.5)
    assert np.bincount(batch.indices) / 4000 == pytest.approx([0.25, 0.25, 0.5], abs=0.01)
    assert batch.weights == pytest.approx(np.where(batch.indices == 2, 0.5**0.5, 1))


def test_alpha_flattens_priorities_and_new_transitions_get_the_highest():
    replay = numbered(2, capacity=3, alpha=0.5)
    replay.update_priorities([0, 1], [1, 16])
    add_one(replay, 2, 0, 3)
    assert np.bincount(replay.sample(9000).indices) == pytest.approx([1000, 4000, 4000], abs=5)


def test_priority_zero_can_still_be_drawn():
    replay = numbered(3, alpha=1)
    replay.update_priorities([0, 1, 2], [0, 0, 1e-5])
    assert set(replay.sample(1000).indices) == {0, 1, 2}


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_bad_priority_is_refused_and_changes_nothing(bad):
    replay = numbered(2, alpha=1)
    with pytest.raises(ValueError, match="finite and not negative"):
        replay.update_priorities([0, 1], [9, bad])
    assert np.bincount(replay.sample(100).indices).tolist() == [50, 50]


def test_late_priority_does_not_land_on_the_transition_that_took_its_slot():
    replay = numbered(3, capacity=2, alpha=1)
    replay.update_priorities([0], [1000])
    assert np.bincount(replay.sample(100).indices).tolist() == [0, 50, 50]


def test_half_full_buffer_never_draws_an_empty_slot():
    replay, rng = numbered(1050, capacity=2100, alpha=1), np.random.default_rng(0)
    for _ in range(500):
        replay.update_priorities(rng.integers(1050, size=200), 10 ** rng.uniform(-6, 3, 200))
        batch = replay.sample(64)
        assert np.array_equal(batch.obs, batch.indices)
        assert ((batch.weights > 0) & (batch.weights <= 1)).all()


@pytest.mark.parametrize("size", [1, 32, 33, 1025, 40_000])
def test_sum_tree_agrees_with_a_cumulative_sum(size):
    rng = np.random.default_rng(size)
    values = rng.random(size) * (rng.random(size) < 0.5)
    values[size // 2] = 1
    tree = _SumTree(size)
    tree.set(np.arange(size), values)
    fractions = rng.random(500)
    expected = np.searchsorted(values.cumsum(), fractions * values.sum(), side="right")
    assert np.array_equal(tree.find(fractions), expected)
    assert np.array_equal(tree.find(np.array([0.0, 1.0])), np.flatnonzero(values)[[0, -1]])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"obs": np.zeros((1, 3, 2), "u1")}, ValueError, "obs has shape"),
        ({"obs": np.zeros((1, 2, 2))}, TypeError, "float64"),
        ({"actions": [0.5]}, TypeError, "float64"),
        ({"truncated": [0, 0]}, ValueError, "truncated has shape"),
        ({"next_obs": np.ones((1, 2, 2), "u1")}, ValueError, "one new frame"),
        ({"streams": ["a", "b"]}, ValueError, "2 streams"),
    ],
)
def test_bad_transition_is_refused_and_not_stored(change, error, message):
    replay, obs = Replay(5, (2, 2), np.uint8, stacked=True), np.zeros((1, 2, 2), "u1")
    good = dict(obs=obs, actions=[0], rewards=[0], next_obs=obs, terminated=[0], truncated=[0])
    with pytest.raises(error, match=message):
        replay.add(**good | change)
    with pytest.raises(ValueError, match="empty"):
        replay.sample(1)


@pytest.mark.parametrize("capacity", [0, -1, 2.5, 2**40])
def test_bad_capacity_is_refused(capacity):
    with pytest.raises(ValueError, match="capacity"):
        Replay(capacity, (1,))
