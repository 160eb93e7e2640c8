"""The user's own screen environments."""

import numpy as np
import pytest
from helpers import CATCH, column, parse, spy_on_update, train

import dqn_atari
from frugalrl import UsageError, make_envs
from frugalrl.envs.observations import _resized

QUICK = (
    f"{CATCH} --total-timesteps 480 --learning-rate 2e-3 --train-frequency 4 "
    "--eval-episodes 20 --end-e 0"
)


def test_learns_from_resized_and_stacked_screens():
    run = train(f"{QUICK} --env-id tiny_envs:ColourScreen-v0 --frame-size 6 8 --frame-stack 3")
    assert column(run, "eval/episodic_return") == [1]


@pytest.mark.parametrize("name", ["Colour", "ChannelsFirst", "Binary"])
def test_each_kind_of_screen_keeps_its_image_when_it_is_resized_and_stacked(name):
    with make_envs(f"tiny_envs:{name}Screen-v0", 8, 0, frame_size=(6, 8), frame_stack=3) as envs:
        rows = envs.obs.reshape(8, 3, 6, -1) > 0
        is_in_lower_half = envs.step([1] * 8).rewards.astype(int)
    assert set(is_in_lower_half) == {0, 1}
    for stack, bar in zip(rows, 3 * is_in_lower_half, strict=True):
        assert stack[:, bar].all()
        assert not np.delete(stack, bar, axis=1).any()


@pytest.mark.parametrize("flags", ["", "--no-normalize-pixels"])
def test_the_network_sees_the_same_whatever_the_type_and_range_of_the_pixels(flags):
    args, values = parse(f"{CATCH} --buffer-size 100 {flags}"), []
    for name in ("Grey", "Float255", "Deep", "Long", "Binary"):
        with make_envs(f"tiny_envs:{name}Screen-v0", 8, 0) as envs:
            replay = dqn_atari.make_replay(args, spec := envs.describe())
            replay.add(*envs.step([0] * 8)[:6])
            model = dqn_atari.init_state(args, spec).model
            values.append(dqn_atari.fit_pixel_statistics(args, model, replay).q_values(envs.obs))
    assert np.ptp(values[0]) > 0.01
    np.testing.assert_allclose(values, [values[0]] * 5, atol=1e-5)


def test_a_large_screen_with_thousands_of_actions_stays_whole(monkeypatch):
    batches = []
    # It would read 2,048 of these screens.
    monkeypatch.setattr(dqn_atari, "fit_pixel_statistics", lambda args, model, replay: model)
    spy_on_update(monkeypatch, lambda batch, _: batches.append(batch))
    train(
        f"{CATCH} --env-id tiny_envs:LargeScreen-v0 --no-normalize-pixels --batch-size 4 "
        "--learning-starts 16 --total-timesteps 32 --eval-episodes 1 --hidden-sizes 4"
    )
    assert [batch.obs.shape for batch in batches] == [(4, 162, 288, 3)] * 2
    assert max(batch.actions.max() for batch in batches) > 1000


@pytest.mark.parametrize(
    ("env_id", "size", "stack", "shape"),
    [
        ("Pong-v5", (42, 64), 2, (2, 42, 64)),
        ("Pong-v4", (42,), None, (4, 42, 42)),
        ("tiny_envs:GreyScreen-v0", None, 1, (1, 12, 16)),
        ("tiny_envs:ChannelsFirstScreen-v0", None, None, (3, 12, 16)),
        ("tiny_envs:ChannelsFirstScreen-v0", (6, 4), None, (6, 4, 3)),
        ("tiny_envs:ColourScreen-v0", (6, 4), 5, (5, 6, 4, 3)),
    ],
)
def test_shapes_in_training_and_evaluation(env_id, size, stack, shape):
    with (
        make_envs(env_id, 2, 0, frame_size=size, frame_stack=stack) as envs,
        envs.remake(1, 1) as other,
    ):
        assert envs.step([0, 0]).next_obs.shape[1:] == other.obs.shape[1:] == shape
        assert envs.stacked == (stack is not None or envs.is_atari)


@pytest.mark.parametrize(
    ("dtype", "mean"), [("uint8", 3), ("int64", 3), ("uint16", 3), ("float32", 2.75)]
)
def test_a_resized_pixel_is_the_mean_of_those_it_covers(dtype, mean):
    resized = _resized(np.array([[1, 1, 8, 8], [1, 8, 8, 8]], dtype), (1, 2))
    assert (resized.tolist(), resized.dtype) == ([[mean, 8]], dtype)


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("CartPole-v1", dict(frame_stack=4), "do not apply"),
        ("tiny_envs:Const-v0", dict(frame_size=(8,)), "--frame-size needs images"),
        ("Pong-v5", dict(frame_size=(8, 8, 3)), "a height and a width"),
        ("Pong-v5", dict(frame_size=(10**6,)), "up to 4096"),
        ("Pong-v5", dict(frame_stack=10**6), "256 or less"),
    ],
)
def test_flags_that_cannot_apply_are_refused(env_id, options, message):
    with pytest.raises(UsageError, match=message):
        make_envs(env_id, 1, 0, **options)
