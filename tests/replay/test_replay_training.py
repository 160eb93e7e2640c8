"""What a training loop uses: specs, columns, `add_steps`, `batches` and stored replays."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import ROOT, contents

from frugalrl import Step, replay_disk
from frugalrl.envs.spec import ArraySpec
from replay import Batch, Replay

VECTOR = ArraySpec((3,))
PICTURE = ArraySpec((2, 4, 4), np.uint8, stacked=True)
NESTED = {"screen": PICTURE, "body": {"joints": VECTOR, "mask": ArraySpec((2,), bool)}}
COLUMNS = {"log_probs": ArraySpec(), "addresses": ArraySpec((2,), np.int64)}


def obs_at(spec, times):
    """Observations that tell their time."""

    def leaf(spec):
        values = np.asarray(times).reshape(*np.shape(times), *[1] * len(spec.shape))
        values = values + (np.arange(spec.shape[0])[:, None, None] if spec.stacked else 0)
        return (values + np.zeros(spec.shape, int)).astype(spec.dtype)

    return jax.tree.map(leaf, spec)


def step_at(spec, time, columns=False):
    times, no = np.array([time]), np.array([False])
    step = Step(obs_at(spec, times), times, times, obs_at(spec, times + 1), no, no, [])
    return step.with_columns(log_probs=-times, addresses=[[time, 7]]) if columns else step


def filled(spec, count=40, capacity=30, **options):
    replay = Replay(capacity, spec, **{"seed": 0} | options)
    for time in range(count):
        replay.add_steps(step_at(spec, time, columns="columns" in options))
    return replay


def shapes(batch):
    return jax.tree.map(lambda array: (array.shape, array.dtype), batch)


@pytest.mark.parametrize("route", ["add", "chunks", "files"])
@pytest.mark.parametrize("compress", [None, False])
def test_dict_observations_and_columns_come_back(route, compress, monkeypatch):
    monkeypatch.setattr("replay.SPILL_BYTES", 100)
    replay = filled(NESTED, 0 if route == "chunks" else 70, columns=COLUMNS, compress=compress)
    if route == "chunks":
        pack = pickle.loads(pickle.dumps(replay.packer()))
        replay.keep_in("files")
        for start in range(0, 70, 7):
            chunk = pack([step_at(NESTED, start + time, columns=True) for time in range(7)], 7)
            replay.add_chunk(pickle.loads(pickle.dumps(chunk)), "actor")
    if route != "add":
        replay.save("replay.npz")
        replay = replay.alike(30)
        replay.load("replay.npz")

    batch = replay.sample(300, n_step=3)
    assert set(batch.indices) == set(range(40, 70))
    assert batch._fields == (*Batch._fields, "log_probs", "addresses")
    np.testing.assert_equal(batch.obs, obs_at(NESTED, batch.indices))
    np.testing.assert_equal(batch.next_obs, obs_at(NESTED, np.minimum(batch.indices + 3, 70)))
    assert np.array_equal(batch.log_probs, -batch.indices)
    assert batch.addresses.tolist() == [[index, 7] for index in batch.indices]
    assert shapes(replay.blank_batch(300)) == shapes(batch)

    sequences = replay.sample_sequences(50, 4)
    times = sequences.indices[:, None] + np.arange(5)
    np.testing.assert_equal(sequences.obs, obs_at(NESTED, np.minimum(times, 70)))
    assert np.array_equal(sequences.log_probs, -np.minimum(times[:, :4], 69))
    assert shapes(replay.blank_sequences(50, 4)) == shapes(sequences)


@pytest.mark.parametrize("in_chunks", [False, True])
def test_an_episode_continues_only_if_every_leaf_does(in_chunks):
    replay = Replay(10, NESTED, seed=0)
    steps = [step_at(NESTED, time) for time in range(3)]
    steps[2].obs["body"]["joints"] += 0.5
    for step in steps:
        if in_chunks:
            replay.add_chunk(replay.packer()([step], 1), "actor")
        else:
            replay.add_steps(step)
    batch = replay.sample(50, n_step=3, gamma=0.5)
    assert set(zip(batch.indices, batch.discounts, strict=True)) == {(0, 0.25), (1, 0.5), (2, 0.5)}


def test_steps_that_do_not_match_the_declaration_are_refused_by_name():
    plain, wide = Replay(5, NESTED), Replay(5, NESTED, columns=COLUMNS)
    step = step_at(NESTED, 0)
    with pytest.raises(ValueError, match=r"'values' is not a column.*columns="):
        plain.add_steps(step.with_columns(values=[0]))
    with pytest.raises(ValueError, match=r"'addresses' is missing.*with_columns"):
        wide.add_steps(step.with_columns(log_probs=[0]))
    with pytest.raises(ValueError, match="addresses has shape"):
        wide.add(*step[:6], log_probs=[0], addresses=[0])
    with pytest.raises(ValueError, match=r"obs has keys.*joints"):
        plain.add_steps(step._replace(obs={"screen": step.obs["screen"]}))
    assert len(plain) == len(wide) == 0
    plain.save("replay.npz")
    with pytest.raises(ValueError, match="log_probs"):
        wide.load("replay.npz")


@pytest.mark.parametrize("name", ["weights", "mask", "truncated", "streams", "_x", "a b", "add_to"])
def test_a_bad_column_name_is_refused(name):
    with pytest.raises(ValueError, match=name):
        Replay(5, VECTOR, columns={name: VECTOR})


def test_batches_with_columns_compile_once():
    traces = []
    mean = jax.jit(lambda batch: traces.append(1) or batch.log_probs.mean())
    for replay in (filled(VECTOR, columns=COLUMNS), filled(VECTOR, columns=COLUMNS)):
        mean(replay.sample(32))
        mean(replay.example_batch())
    assert len(traces) == 1


@pytest.mark.parametrize("spec", [VECTOR, PICTURE])
def test_updates_add_up_to_whole_calls(spec):
    replay = filled(spec, 0, batch_size=5, updates_per_call=2)
    replay.batches(1)  # counts, though nothing iterates over it
    assert list(replay.batches(3)) == []
    replay.add_steps(step_at(spec, 0))
    assert [len(batch.rewards) for batch in replay.batches(0)] == [10, 10]
    assert [len(list(replay.batches(0.1))) for _ in range(40)] == ([0] * 19 + [1]) * 2
    next(replay.batches(6))
    assert len(list(replay.batches(0))) == 2
    for bad in (-1, np.nan, np.inf):
        with pytest.raises(ValueError, match="updates"):
            replay.batches(bad)


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("spec", [VECTOR, NESTED])
def test_batches_are_samples_with_weights_normalised_for_each_update(spec, sequences):
    options = dict(batch_size=4, updates_per_call=3, n_step=2, gamma=0.5, sequences=sequences)
    replay, twin = (filled(spec, alpha=1, **options) for _ in range(2))
    for each in (replay, twin):
        each.update_priorities(np.arange(10, 40), np.arange(1, 31))
    for batch in replay.batches(36, beta=0.4):
        if sequences:
            expected = twin.sample_sequences(12, 2, beta=0.4)
        else:
            expected = twin.sample(12, n_step=2, gamma=0.5, beta=0.4)
        np.testing.assert_equal(batch._replace(weights=0), expected._replace(weights=0))
        weights = expected.weights.reshape(3, 4)
        assert batch.weights == pytest.approx((weights / weights.max(1, keepdims=True)).ravel())
        assert shapes(batch) == shapes(replay.example_batch())


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize(("spec", "ahead"), [(VECTOR, 0), (PICTURE, 8)])
def test_only_pictures_are_drawn_ahead(spec, ahead, compress):
    threads = set(threading.enumerate())
    replay = filled(spec, 1, compress=compress)
    list(replay.batches(10))
    replay.add_steps(step_at(spec, 1))
    assert [batch.indices.max() for batch in replay.batches(10)] == [0] * ahead + [1] * (10 - ahead)
    assert bool(set(threading.enumerate()) - threads) == bool(ahead)


def test_the_timer_covers_the_work_and_never_a_yield():
    replay, events = filled(PICTURE), []

    @contextlib.contextmanager
    def timer():
        events.append("(")
        yield
        events.append(")")

    replay.timer = timer
    replay.add_steps(SimpleNamespace(add_to=lambda given: events.append(str(len(given)))))
    for _ in replay.batches(2):
        events.append("update")
    assert "".join(events) == "(30)()update()update()"


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("spec", [VECTOR, NESTED])
def test_a_loaded_replay_yields_the_batches_that_the_saved_one_would(spec, sequences):
    def train(replay, times):
        seen = []
        for time in times:
            if time % 4 == 0:  # rarely, so that the ages of the priorities count too
                replay.add_steps(step_at(spec, 2 * time, columns=True))
            for batch in replay.batches(6.7, beta=0.5):
                replay.defer_priorities(batch.indices, batch.indices % 5 * time)
                seen.append(batch)
        return seen

    options = dict(alpha=0.6, columns=COLUMNS, updates_per_call=2, n_step=2, sequences=sequences)
    saved, loaded = filled(spec, **options), filled(spec, 3, seed=1, **options)
    train(saved, range(50, 54))
    saved.save("replay.npz")
    loaded.load("replay.npz")
    np.testing.assert_equal(train(loaded, range(54, 62)), train(saved, range(54, 62)))


def test_queued_batches_of_another_size_are_not_loaded():
    saved, loaded = filled(PICTURE), filled(PICTURE, 0, batch_size=5)
    list(saved.batches(3))
    saved.save("replay.npz")
    loaded.load("replay.npz")
    assert len(next(loaded.batches(1)).rewards) == 5


def test_deferred_priorities_count_after_eight_draws_or_when_too_many_wait():
    replay = filled(VECTOR, 2, alpha=1)
    replay.defer_priorities([0], [1e9])
    assert [replay.sample(10).indices.max() for _ in range(9)] == [1] * 8 + [0]
    replay.defer_priorities([1], [1e18])
    for _ in range(31):
        replay.defer_priorities([0], [1e9])
    assert set(replay.sample(10).indices) == {0}
    replay.defer_priorities([0], [1e9])
    assert set(replay.sample(10).indices) == {1}


@pytest.mark.parametrize("can_link", [True, False])
def test_a_run_trains_from_the_replay_of_another(can_link, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setattr("replay.SPILL_BYTES", 100)
    if not can_link:
        monkeypatch.setattr(os, "link", lambda *_: os.stat(tmp_path / "nowhere"))
    source = filled(NESTED, 10)
    source.keep_in("source/checkpoints/replay")
    source.save("source/checkpoints/9-step-900/replay.npz")
    source.add_steps(step_at(NESTED, 10))
    source.save("source/checkpoints/10-step-11/replay.npz")
    before = contents("source")

    replay = source.alike(30)
    replay.keep_in("own")
    replay.load("~/source")
    assert len(replay) == 11
    for time in range(11, 35):
        replay.add_steps(step_at(NESTED, time))
    assert set(replay.save("own.npz")) == set(Path("own").resolve().iterdir())
    assert contents("source") == before
    shutil.rmtree("source")
    replay.load("own.npz")
    batch = replay.sample(100)
    np.testing.assert_equal(batch.obs, obs_at(NESTED, batch.indices))


def test_a_folder_with_no_replay_is_refused():
    with pytest.raises(ValueError, match="has no checkpoint"):
        Replay(5, VECTOR).load(".")
    Path("checkpoints/000001-step-5").mkdir(parents=True)
    with pytest.raises(ValueError, match="holds no replay"):
        Replay(5, VECTOR).load(".")


def test_a_file_is_verified_once_until_it_changes(monkeypatch):
    read, checksum = [], replay_disk._checksum
    monkeypatch.setattr(replay_disk, "_checksum", lambda path: read.append(path) or checksum(path))
    replay = filled(PICTURE)
    replay.keep_in(".")
    needed = replay.save("replay.npz")
    for path in needed:
        replay_disk.verify(path.name)
    replay.load("replay.npz")
    assert read == needed != []
    needed[0].write_bytes(needed[0].read_bytes()[::-1])
    with pytest.raises(ValueError, match="checksum"):
        replay_disk.verify(needed[0])


def test_the_files_of_the_first_release_load_and_draw_the_same():
    shutil.copytree(ROOT / "tests/fixtures/release_1/replay", "copy")
    replay = Replay(150, (3, 16, 16), np.uint8, stacked=True, alpha=0.6)
    replay.load("copy/replay.npz")
    batch = replay.sample(64, n_step=3, gamma=0.5, beta=0.4)
    with np.load("copy/next_batch.npz") as expected:
        np.testing.assert_equal(batch._asdict(), dict(expected))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mapped memory as data")
def test_planning_a_huge_replay_takes_no_memory():
    code = """
import resource, numpy as np, replay
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
huge = replay.Replay(10**9, (376,), action_shape=(17,), action_dtype=np.float32, alpha=0.6)
assert huge.forecast(10**9)[0] > 10**12 and huge.blank_batch(10**9) and huge.packer()
assert len(huge) == huge.nbytes == 0
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)
