"""`success_share`: discounted returns, and the rows that are drawn by them."""

import numpy as np
import pytest

from replay import Replay

UNKNOWN = -np.inf


def holding(rewards, terminated, capacity=100, truncated=None, **options):
    """Each argument is [steps, streams]. An action is its transition's index."""
    replay = Replay(capacity, (), **{"seed": 0, "success_share": 0.5} | options)
    rewards = np.array(rewards, float)
    terminated = np.broadcast_to(terminated, rewards.shape)
    truncated = np.zeros(rewards.shape) if truncated is None else truncated
    obs = np.zeros(rewards.shape[1])
    for step, actions in enumerate(np.arange(rewards.size).reshape(rewards.shape)):
        replay.add(obs, actions, rewards[step], obs, terminated[step], truncated[step])
    return replay


def returns_of(replay, gamma):
    batch = replay.sample(2000, gamma=gamma)
    assert batch.actions.tolist() == batch.indices.tolist()
    return [value for _, value in sorted(set(zip(batch.indices, batch.returns, strict=True)))]


def test_a_return_ends_at_a_termination_and_is_unknown_at_any_other_end():
    replay = holding(
        rewards=[[1, 8], [2, 8], [4, 8], [16, 8]],
        terminated=[[0, 0], [0, 0], [1, 0], [0, 1]],
        truncated=[[0, 0], [0, 1], [0, 0], [0, 0]],
    )
    assert returns_of(replay, 0.5) == [3, UNKNOWN, 4, UNKNOWN, 4, 12, UNKNOWN, 8]


@pytest.mark.parametrize("capacity", [7, 100])
def test_a_long_episodes_return_leaves_out_the_smallest_discounts(capacity):
    """Four rewards count, as 0.5 ** 4 is the first discount below 0.075."""
    replay = holding([[0], [0], [0], [0], [0], [8], [0], [0], [16], [0]], False, capacity)
    expected = [0, 0, 1, 2, 4, 8 + 2, 4, UNKNOWN, UNKNOWN, UNKNOWN]
    assert returns_of(replay, 0.5) == expected[-capacity:]


def test_without_a_discount_only_a_termination_makes_a_return_known():
    assert returns_of(holding([[1], [1], [1]], [[0], [1], [0]]), 1) == [2, 1, UNKNOWN]
    assert np.all(holding(np.ones((1100, 1)), False, 2000).sample(500, gamma=1).returns == UNKNOWN)


def test_each_updates_first_rows_are_drawn_by_their_return_above_the_mean():
    """The mean is 2, so the gains of the last two are 1 and 3."""
    replay = holding([[0], [0], [3], [5]], True, batch_size=4000, updates_per_call=2)
    (batch,) = replay.batches(2)
    for successes, others in batch.indices.reshape(2, 2, 2000):
        assert np.bincount(successes) / 2000 == pytest.approx([0, 0, 0.25, 0.75], abs=0.04)
        assert np.bincount(others) / 2000 == pytest.approx([0.25] * 4, abs=0.04)
    assert batch.returns.tolist() == batch.rewards.tolist()


def test_only_recent_transitions_count_as_successes(monkeypatch):
    monkeypatch.setattr("replay._SUCCESS_WINDOW", 2)
    batch = holding([[9], [9], [9], [1], [0]], True, capacity=4).sample(200)
    assert set(batch.indices[:100]) == {3}


@pytest.mark.parametrize("terminated", [True, False], ids=["alike", "unknown"])
def test_where_no_return_stands_out_the_draw_is_the_usual_one(terminated):
    with_share = holding(np.ones((4, 1)), terminated).sample(50)
    without = holding(np.ones((4, 1)), terminated, success_share=0).sample(50)
    assert with_share.indices.tolist() == without.indices.tolist()


def test_successes_have_the_mean_weight_of_the_other_rows():
    replay = holding([[0], [1]], True, alpha=1)
    replay.update_priorities([0, 1], [1, 4])
    batch = replay.sample(100)
    others = np.where(batch.indices[50:] == 0, 1, 0.25)
    assert batch.weights[50:] == pytest.approx(others)
    assert batch.weights[:50] == pytest.approx(np.full(50, others.mean()))


@pytest.mark.parametrize("saved_share", [0, 0.5])
def test_a_saved_replay_goes_on_with_returns_whether_or_not_it_had_them(saved_share):
    saved = Replay(9, (2, 2), success_share=saved_share)
    saved.add_episode(np.zeros((3, 2, 2)), [0, 0], [0, 1], terminated=True)
    saved.draw_ahead(1)
    saved.save("replay.npz")
    loaded = Replay(9, (2, 2), success_share=0.5)
    loaded.load("replay.npz")
    (batch,) = loaded.batches(1)
    assert batch.returns == pytest.approx(np.where(batch.indices, 1, 0.99))


@pytest.mark.parametrize(
    "options",
    [{"success_share": 1}, {"success_share": -0.1}, {"sequences": True}, {"hindsight": min}],
)
def test_what_cannot_work_is_refused(options):
    with pytest.raises(ValueError, match="success_share"):
        Replay(9, (), **{"success_share": 0.5} | options)
