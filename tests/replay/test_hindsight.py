import numpy as np
import pytest

from frugalrl import ArraySpec
from replay import Replay

PLACE = ArraySpec((1,))
REAL_GOAL = -1


def filled(capacity=100):
    """Two streams walk 1 a step in episodes of 4, which start at 0, 10, 100 and 110."""

    def reward(achieved, desired):
        return achieved[:, 0] - desired[:, 0]

    def obs(places):
        return {"achieved_goal": places, "desired_goal": np.full_like(places, REAL_GOAL)}

    specs = {"achieved_goal": PLACE, "desired_goal": PLACE}
    replay = Replay(capacity, specs, hindsight=reward, seed=0)
    for place in [0, 1, 2, 3, 10, 11, 12, 13]:
        places, ends = np.float32([[place], [place + 100]]), [place % 10 == 3] * 2
        replay.add(obs(places), [0, 0], [7, 7], obs(places + 1), [False] * 2, ends)
    return replay


@pytest.mark.parametrize("capacity", [100, 11])
def test_four_goals_in_five_come_evenly_from_later_in_the_same_episode(capacity):
    replay = filled(capacity)
    replay.sample(100)  # must leave the stored goals and rewards as they were
    batch = replay.sample(40_000)
    places, goals = batch.obs["achieved_goal"][:, 0], batch.obs["desired_goal"][:, 0]
    is_new = goals != REAL_GOAL
    assert is_new.mean() == pytest.approx(0.8, abs=0.01)
    assert np.array_equal(batch.next_obs["desired_goal"][:, 0], goals)
    assert np.array_equal(batch.rewards, np.where(is_new, places + 1 - goals, 7))
    assert ((goals > places) & (goals // 10 == places // 10))[is_new].all()
    reached, counts = np.unique(goals[is_new & (places == 110)], return_counts=True)
    assert reached.tolist() == [111, 112, 113, 114]
    assert counts / counts.sum() == pytest.approx([0.25] * 4, abs=0.03)


def test_each_step_of_a_window_is_paid_for_the_new_goal():
    batch = filled().sample(2000, n_step=2, gamma=0.5)
    places, goals = batch.obs["achieved_goal"][:, 0], batch.obs["desired_goal"][:, 0]
    assert set(batch.rewards[(places == 0) & (goals == 4)]) == {-3 + 0.5 * -2}
    assert set(batch.rewards[(places == 3) & (goals == 4)]) == {0}
    assert set(batch.rewards[(places == 0) & (goals == REAL_GOAL)]) == {7 + 0.5 * 7}
