"""Actions of every kind, and masks of the legal ones."""

import itertools

import jax
import numpy as np
import pytest
from gymnasium import spaces
from made_to_order import VECTOR, make, play

from frugalrl import UsageError, make_envs

TWO_CHOICES = spaces.MultiDiscrete([2, 3], start=[5, -1])
SIDE = spaces.Discrete(2, start=3)
FLOATS = spaces.Dict(
    wheels=spaces.Box(0, 2, (2, 1), np.float64), arm=spaces.Tuple([spaces.Box(-3, 3, (1,))])
)
WHOLES = spaces.Tuple([SIDE, spaces.Dict(both=TWO_CHOICES, light=spaces.MultiBinary(1))])
MIX = spaces.Dict(side=SIDE, amount=spaces.Box(0, np.inf, (1,)), both=TWO_CHOICES)


def taken(envs, action):
    envs.step([action] * 2)
    parts = jax.tree.leaves(envs.info[0]["action"])  # in the order of their keys
    return np.concatenate([np.ravel(part) for part in parts]).tolist()


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (spaces.Discrete(3, start=-1), [[-1, 0, 1]]),
        (TWO_CHOICES, [[5, 6], [-1, 0, 1]]),
        (spaces.MultiBinary([2, 2]), [[0, 1]] * 4),
        (spaces.Box(np.array([0, 1]), np.array([2, 2]), dtype=np.int32), [[0, 1, 2], [1, 2]]),
        (WHOLES, [[3, 4], [5, 6], [-1, 0, 1], [0, 1]]),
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


@pytest.mark.parametrize(
    ("own", "offered"),
    [
        ((-np.inf, np.inf), (-10, 10)),
        ((-3e38, 3e38), (-10, 10)),
        ((-1e5, 1e5), (-10, 10)),
        ((-5, np.inf), (-5, 10)),
        ((5, 1e30), (5, 15)),
        ((-np.inf, 5), (-10, 5)),
        ((-np.inf, -5), (-15, -5)),
        ((0, 1e6), (0, 1e6)),
        ((-400, 400), (-400, 400)),
    ],
)
def test_only_open_sides_get_the_limit(own, offered):
    space = spaces.Box(*np.float32([[own[0], -20], [own[1], 20]]))
    with make(VECTOR, space, actions="continuous", action_limit=10) as envs:
        assert envs.describe().action_bounds.T.tolist() == [list(offered), [-20, 20]]
        assert envs.has_limited_actions == (own != offered) == ("--action-limit" in envs.protocol)
        assert taken(envs, [1e9, 1e9]) == [offered[1], 20]
        with envs.remake(1, 0) as other:
            assert other.action_space == envs.action_space


@pytest.mark.parametrize("limit", [None, 1e6])
def test_finite_bounds_are_never_widened(limit):
    with make(VECTOR, spaces.Box(-1e5, 1e5, (1,)), actions="either", action_limit=limit) as envs:
        assert envs.action_bounds.tolist() == [[-1e5], [1e5]] and not envs.has_limited_actions


@pytest.mark.parametrize("kind", ["continuous", "mixed", "either"])
def test_a_dict_of_boxes_is_one_box(kind):
    with make(VECTOR, FLOATS, actions=kind) as envs:
        assert envs.action_bounds.tolist() == [[0, 0, -3], [2, 2, 3]]
        assert taken(envs, [0.5, 9, -1]) == [-1, 0.5, 2]
        assert envs.info[0]["action"]["wheels"].dtype == np.float64


def test_a_mix_has_a_column_for_each_option_and_the_largest_wins():
    with make(VECTOR, MIX, actions="mixed", action_limit=10) as envs:
        assert envs.action_bounds.T.tolist() == [[-1, 1]] * 2 + [[0, 10]] + [[-1, 1]] * 5
        assert taken(envs, [2, 3, 7.5, 0, -1, -0.3, -0.2, -0.1]) == [7.5, 5, 1, 4]


def test_worker_processes_get_the_same_structured_actions():
    def rewards(processes):
        with make_envs("user_envs:Order", 3, 0, actions="mixed", processes=processes) as envs:
            return np.array([step.rewards for step in play(envs, 12)])

    assert (alone := rewards(0)).any() and np.array_equal(alone, rewards(2))


@pytest.mark.parametrize(
    ("space", "kind", "message"),
    [
        *[
            (MIX, kind, r"ppo_continuous\.py takes these")
            for kind in ("discrete", "choices", "continuous", "either")
        ],
        (FLOATS, "choices", r"ppo_continuous\.py takes these"),
        (WHOLES, "mixed", r" ppo\.py takes these"),
        (MIX, "mixed", "finite bounds.*--action-limit"),
        (spaces.Tuple([VECTOR, spaces.Discrete(10**6)]), "mixed", "at most 65,536"),
        (spaces.Tuple([VECTOR, spaces.Text(3)]), "mixed", r"continuous actions, not Tuple.*\)$"),
        (spaces.Dict(), "either", r"actions, not Dict\(\)$"),
    ],
)
def test_actions_of_another_kind_are_refused(space, kind, message):
    with pytest.raises(UsageError, match=message):
        make(VECTOR, space, actions=kind)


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
