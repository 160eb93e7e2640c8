"""Batches that are built on the device are those of the host, for far fewer bytes."""

import gc

import jax
import numpy as np
import pytest
from helpers import CATCH, parse, summary, train, train_until

import dqn_atari
from frugalrl import ArraySpec, TrainingRun, UsageError, devices, replay_device
from frugalrl.run import dry_run
from replay import Replay

SPEC = {"screen": ArraySpec((3, 4, 4), np.uint8, stacked=True), "depth": ArraySpec((4, 4))}
STREAMS = 3


def random_steps(count):
    """Episodes of about seven steps."""
    rng = np.random.default_rng(0)

    def fresh():
        screen = rng.integers(256, size=(STREAMS, 3, 4, 4), dtype=np.uint8)
        return {"screen": screen, "depth": rng.random((STREAMS, 4, 4), np.float32)}

    obs = fresh()
    for _ in range(count):
        next_obs, ends = fresh(), rng.random(STREAMS) < 0.15
        next_obs["screen"][:, :-1] = obs["screen"][:, 1:]
        yield obs, np.zeros(STREAMS, int), rng.random(STREAMS), next_obs, ends, ends & False
        obs = fresh()
        for name in obs:
            obs[name][~ends] = next_obs[name][~ends]


def all_batches(kept_bytes, route, sequences):
    replay = Replay(60, SPEC, batch_size=8, n_step=2, sequences=sequences, seed=0)
    if kept_bytes is not None:
        kept = {(name,): kept_bytes for name in SPEC if kept_bytes}
        replay_device.attach(replay, kept, devices.free_device_memory)
    replay.keep_in(f"files-{kept_bytes}")
    steps, batches = list(random_steps(60)), []
    for start in range(0, 60, 4):
        if route == "chunks":
            replay.add_chunk(replay.packer()(steps[start : start + 4], 4 * STREAMS), "actor")
        else:
            for step in steps[start : start + 4]:
                replay.add(*step)
        batches += replay.batches(2)
        if route == "going back" and start == 20:
            replay.save(f"{kept_bytes}.npz")
        if route == "going back" and start == 40:
            replay.load(f"{kept_bytes}.npz")
    return batches


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("route", ["add", "chunks", "going back"])
def test_the_batches_are_the_same_however_they_are_built(route, sequences, monkeypatch):
    monkeypatch.setattr("replay.SPILL_BYTES", 2000)
    expected = all_batches(None, route, sequences)
    for kept_bytes in (0, 100, 10**5):  # sent for each batch, kept in too little room, kept
        batches = all_batches(kept_bytes, route, sequences)
        assert isinstance(batches[-1].obs["screen"], jax.Array)
        np.testing.assert_equal(jax.device_get(batches), expected)


def test_the_devices_memory_is_taken_before_the_first_step():
    def held():
        return sum(array.nbytes for array in jax.live_arrays() if array.shape[1:] == (16,))

    gc.collect()  # or an earlier test's arrays may be freed between the two counts
    replay, before = Replay(60, SPEC), held()
    replay_device.attach(replay, {("screen",): 160_000}, devices.free_device_memory)
    assert held() - before == 160_000


def test_frames_that_outgrow_the_device_are_sent_instead(monkeypatch, capsys):
    monkeypatch.setattr(devices, "free_device_memory", lambda: 5000)
    batches = jax.device_get(all_batches(100, "add", False))
    np.testing.assert_equal(batches, all_batches(None, "add", False))
    assert "outgrown the device" in capsys.readouterr().err


def test_a_run_is_the_same_wherever_its_frames_are_and_may_change_that_as_it_resumes():
    flags = f"{CATCH} --frame-stack 3 --n-step 2 --total-timesteps 480 --eval-episodes 0"
    train_until(336, f"{flags} --frames-on host", "changed")  # in mid-episode
    changed = train(f"{flags} --frames-on device", "changed")
    assert summary(changed)["state_digest"] == summary(train(flags))["state_digest"]


@pytest.mark.parametrize(("free", "is_kept"), [(20e9, True), (6e9, False)])
def test_the_plan_keeps_the_frames_on_a_device_that_has_room(free, is_kept, monkeypatch):
    monkeypatch.setattr(devices, "free_device_memory", lambda: free)
    flags = f"{CATCH} --frame-size 84 84 --total-timesteps 1e6 --buffer-size 1e6 --dry-run"
    plan = dry_run(parse(flags), dqn_atari.ALGORITHM)
    sizes = [item.size for item in plan.items if "plain frames" in item.name]
    assert [7e9 < size < 12e9 for size in sizes] == [True] * is_kept
    if not is_kept:
        with pytest.raises(UsageError, match="largest part is the replay's plain frames"):
            train(f"{flags} --frames-on device")


def test_dqns_defaults_send_35_kb_a_step(monkeypatch, capfd, request):
    sent, steps = [], range(128, 192)

    def guard(level):
        jax.config.update("jax_transfer_guard_host_to_device", level)

    def watched_end_iteration(training, *given, **options):
        end_iteration(training, *given, **options)
        guard("log_explicit" if training.step in steps else "allow")

    def counting(function, pick):
        def call(*given):
            if jax.config.jax_transfer_guard_host_to_device == "log_explicit":
                leaves = jax.tree.leaves(pick(*given))
                sent.extend(np.asarray(x).nbytes for x in leaves if not isinstance(x, jax.Array))
            return function(*given)

        return call

    end_iteration = TrainingRun._end_iteration
    monkeypatch.setattr(TrainingRun, "_end_iteration", watched_end_iteration)
    request.addfinalizer(lambda: guard("allow"))
    for module, name, pick in [
        (dqn_atari, "explore", lambda *given: given),
        (dqn_atari, "update", lambda args, state, batch: batch._replace(indices=None)),  # unused
        (replay_device, "_scatter", lambda *given: given),
        (replay_device, "_gather", lambda *given: given[:2]),
    ]:
        monkeypatch.setattr(module, name, counting(getattr(module, name), pick))
    network = "--conv-channels 1 --conv-kernels 8 --conv-strides 8 --hidden-sizes 4"
    flags = f"{network} --learning-starts 64 --total-timesteps 200 --eval-episodes 0"
    train(f"--env-id PongNoFrameskip-v4 {flags} --frames-on device")
    assert capfd.readouterr().err.count("host-to-device transfer") == len(sent)  # none is missed
    assert 5 * 84 * 84 < sum(sent) / len(steps) <= 35_500  # a stack to act on, and the new frame
