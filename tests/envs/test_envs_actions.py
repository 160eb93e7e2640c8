"""Discrete actions of every kind, and masks of the legal ones."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces
from made_to_order import VECTOR, make, play

from frugalrl import UsageError, make_envs

TWO_CHOICES = spaces.MultiDiscrete([2, 3], start=[5, -1])


def taken(envs, action):
    envs.step([action] * 2)
    return np.ravel(envs.info[0]["action"]).tolist()


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (spaces.Discrete(3, start=-1), [[-1, 0, 1]]),
        (TWO_CHOICES, [[5, 6], [-1, 0, 1]]),
        (spaces.MultiBinary([2, 2]), [[0, 1]] * 4),
        (spaces.Box(np.array([0, 1]), np.array([2, 2]), dtype=np.int32), [[0, 1, 2], [1, 2]]),
    ],
)
def test_each_action_is_offered_once_as_a_combination_and_as_choices(space, options):
    every_action = list(map(list, itertools.product(*options)))
    sizes = tuple(map(len, options))
    for kind in ("discrete", "either"):
        with make(VECTOR, space, actions=kind) as envs:
            spec = envs.describe()
            assert (spec.action.shape, spec.choices) == ((), (len(every_action),))
            assert [taken(envs, action) for action in range(spec.num_actions)] == every_action
    with make(VECTOR, space, actions="choices") as envs:
        spec = envs.describe()
        assert (spec.action.shape, spec.choices) == ((len(sizes),), sizes)
        assert [taken(envs, action) for action in np.ndindex(sizes)] == every_action
        with pytest.raises(ValueError, match="not valid"):
            envs.step([sizes] * 2)


@pytest.mark.parametrize("size", [17, 1_000_000])
def test_too_many_combinations_are_refused(size):
    with pytest.raises(UsageError, match="at most 65,536"):
        make(VECTOR, spaces.MultiBinary(size), actions="discrete")


def test_as_choices_they_are_few():
    with make(VECTOR, spaces.MultiBinary(100), actions="choices") as envs:
        assert play(envs, 1)[0].actions.shape == (2, 100)


@pytest.mark.parametrize("kind", [None, "continuous"])
def test_random_continuous_actions_fill_their_bounds(kind):
    with make(VECTOR, spaces.Box(2, 3, (2, 2)), actions=kind) as envs:
        actions = np.stack([step.actions for step in play(envs, 20)])
    assert 2 <= actions.min() < 2.1 < 2.9 < actions.max() <= 3


def legal(time):
    return np.arange(4) % 2 == time % 2


@pytest.mark.parametrize(
    "source",
    [
        dict(info=lambda time: {"action_mask": legal(time).astype(np.int8)}),
        dict(members={"action_masks": lambda env: legal(env.time).tolist()}),
        dict(
            obs_space=spaces.Dict(observation=VECTOR, action_mask=spaces.Box(0, 1, (4,))),
            obs=lambda time: {"observation": VECTOR.sample(), "action_mask": legal(time)},
        ),
    ],
)
def test_a_mask_from_any_source_is_part_of_the_observation(source):
    keywords = dict(structured=True, env_wrappers=("gymnasium:Wrapper",), actions="either")
    with make(action_space=spaces.Discrete(4, start=1), **source, **keywords) as envs:
        layout = envs.describe().layout
        for time, step in enumerate(play(envs, 9)):
            assert set(step.obs) == {"observation", "action_mask"}
            np.testing.assert_array_equal(layout.mask(step.obs)[0], legal(time), strict=True)
            np.testing.assert_array_equal(step.next_obs["action_mask"][0], legal(time + 1))
            assert legal(time)[step.actions].all()
        assert layout.inputs(envs.obs).vector.shape == (2, 3)


def test_masked_takes_no_illegal_action_also_after_a_restart():
    with make_envs("user_envs:Masked", 3, 0, structured=True) as envs:
        play(envs, 14)
        envs.restart(envs.snapshot(), 14)
        assert {action for step in play(envs, 20) for action in step.actions} == set(range(6))
    with make_envs("user_envs:Masked", 3, 0) as envs:
        assert envs.obs.shape == (3, 3)


@pytest.mark.parametrize("mask", [[0, 1, 1, 0, 1], (np.array([0, 1]), np.array([1, 0, 1]))])
def test_masks_of_several_choices(mask):
    keywords = dict(info=lambda _: {"action_mask": mask}, structured=True)
    for kind, expected in [("discrete", [0, 0, 0, 1, 0, 1]), ("choices", [0, 1, 1, 0, 1])]:
        with make(VECTOR, TWO_CHOICES, actions=kind, **keywords) as envs:
            assert envs.obs["action_mask"][0].tolist() == expected
            assert envs.describe().num_actions == len(expected)
            rng = np.random.default_rng(0)
            seen = {tuple(taken(envs, envs.random_actions(rng)[0])) for _ in range(20)}
            assert seen == {(6, -1), (6, 1)}


def test_a_mask_of_combinations_makes_them_one_choice():
    keywords = dict(info=lambda _: {"action_mask": np.eye(2, 3)}, structured=True)
    with make(VECTOR, TWO_CHOICES, actions="choices", **keywords) as envs:
        assert envs.describe().choices == (6,)
        assert taken(envs, [4]) == [6, 0]


@pytest.mark.parametrize("last", [{"action_mask": [0, 0]}, {}])
def test_no_legal_action_is_all_at_the_end(last):
    with make(info=lambda t: last if t == 4 else {"action_mask": [1, 0]}, structured=True) as envs:
        assert play(envs, 4)[-1].next_obs["action_mask"].all()
        assert envs.obs["action_mask"].tolist() == [[True, False]] * 2


@pytest.mark.parametrize(
    ("when", "mask", "message"),
    [
        (0, [0, 0], "no legal action"),
        (2, [0, 0], "no legal action"),
        (2, None, "now none"),
        (0, [1, 1, 1], "a mask of 3"),
        (2, [1, 1, 1], "action_mask of 3"),
        (0, [0, -np.inf], "not all 0 and 1"),
    ],
)
def test_a_bad_mask_is_blamed(when, mask, message):
    def info(time):
        return {"action_mask": mask if time == when else [1, 1]}

    with pytest.raises(ValueError, match=message) as caught:
        play(make(info=info, structured=True), when)
    assert caught.value.is_environments_fault


def test_a_mask_that_reset_does_not_give_is_warned_of(capsys):
    play(make(info=lambda time: {"action_mask": [1, 0]} if time else {}, structured=True), 3)
    assert capsys.readouterr().err.count("`reset` gives none") == 1
