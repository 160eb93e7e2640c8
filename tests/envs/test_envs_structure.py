"""Observations that keep their structure, and how a network reads them."""

import os
import subprocess
import sys
from importlib.util import find_spec

import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import ENVIRONMENT
from made_to_order import VECTOR, make, play

from frugalrl import ArraySpec, UsageError, make_envs
from replay import Replay

COLOUR = spaces.Box(0, 255, (12, 16, 3), np.uint8)
NESTED = spaces.Dict(
    camera=COLOUR,
    body=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), VECTOR]),
    switches=spaces.MultiBinary(2),
    speed=spaces.Box(0, 1, (), np.float64),
    order=spaces.Text(5),
)


def shapes(arrays):
    return jax.tree.map(lambda x: x.shape[1:], arrays)


def test_dicts_and_tuples_keep_their_structure():
    value = dict(camera=COLOUR.sample(), body=(1, [0, 2], [0.5] * 3), switches=[1, 0], speed=0.25)
    with make(NESTED, obs=lambda _: value | {"order": "go"}, structured=True) as envs:
        obs, spec = play(envs, 4)[-1].next_obs, envs.describe()
    assert np.array_equal(obs["camera"][0], value["camera"]) and obs["camera"].dtype == np.uint8
    pictures, grids, vector, _ = spec.layout.inputs(obs)
    assert shapes(pictures) == [(12, 16, 3)] and not grids and spec.layout.mask(obs) is True
    expected = [[0, 0, 1], [1, 0, 0, 0, 1], [0.5] * 3, [0.25], [1, 0]]
    assert vector[0].tolist() == np.concatenate(expected).tolist()
    assert list(obs["body"]) == ["0", "1", "2"] and obs["body"]["0"].dtype == np.float32
    assert jax.tree.map(lambda leaf: leaf.shape, spec.obs) == shapes(obs)
    assert envs.protocol.count("order is text, and is left out") == 1
    assert "camera: a 12x16x3 uint8 image, 3 channels last" in envs.protocol


def test_a_large_discrete_is_one_integer_to_embed():
    space = spaces.Dict(place=spaces.Discrete(1000, start=-5), speed=VECTOR)
    value = dict(place=245, speed=[0.5] * 3)
    with make(space, obs=lambda _: value, structured=True, embed_states=True) as envs:
        spec, obs = envs.describe(), play(envs, 4)[-1].next_obs
        with envs.remake(1, 0) as other:
            assert other.layout == envs.layout
    assert spec.obs["place"] == ArraySpec((), np.dtype(np.int32), kind="category", count=1000)
    assert "place: one of 1,000 states" in envs.protocol
    replay = Replay(4, spec.obs)
    replay.add(obs, [0, 0], [0, 0], obs, [False] * 2, [False] * 2)
    inputs = spec.layout.inputs(replay.sample(3).obs)
    ((ids, count),) = inputs.categories
    assert (ids.tolist(), ids.dtype, count) == ([250] * 3, np.int32, 1000)
    assert inputs.vector.tolist() == [[0.25, 0.5, 0.5, 0.5]] * 3


@pytest.mark.parametrize(
    ("count", "keywords", "shape"),
    [
        (256, {}, (256,)),
        (257, {}, ()),
        (1_000_000, dict(actions="either"), ()),
        (1_000_001, {}, (1,)),
        (257, dict(embed_states=False), (257,)),
        (257, dict(structured=False), (257,)),
    ],
)
def test_which_discretes_are_embedded(count, keywords, shape):
    keywords = dict(structured=True, embed_states=True) | keywords
    with make(spaces.Discrete(count), **keywords) as envs:
        assert envs.describe().obs.shape == shape
        assert bool(envs.layout.inputs(envs.obs).categories) == (shape == ())


def test_a_state_outside_its_space_is_blamed():
    keywords = dict(obs=lambda time: 19_999 + time, structured=True, embed_states=True)
    with pytest.raises(ValueError, match="of 20000, which is not in") as caught:
        play(make(spaces.Discrete(20_000), **keywords), 1)
    assert caught.value.is_environments_fault


def test_without_structure_they_are_joined_as_gymnasium_does():
    value = NESTED.sample()
    with make(NESTED, obs=lambda _: value) as envs:
        np.testing.assert_array_equal(envs.obs[0], spaces.flatten(NESTED, value), strict=True)


def test_a_layout_is_a_value_and_works_under_jit_with_any_leading_axes():
    space = spaces.Dict(all=NESTED, board=spaces.Box(-1, 2, (5, 5), np.int8))
    with make(space, structured=True, frame_stack=2) as envs, envs.remake(1, 7) as other:
        layout, obs = envs.describe().layout, envs.obs
        assert len({layout, other.describe().layout}) == 1
    jitted = jax.jit(lambda layout, obs: layout.inputs(obs), static_argnums=0)(layout, obs)
    over_time = layout.inputs(jax.tree.map(lambda x: x[None], obs))
    for plain, *others in zip(
        *map(jax.tree.leaves, (layout.inputs(obs), jitted, over_time)), strict=True
    ):
        np.testing.assert_array_equal(others[0], plain, strict=True)
        np.testing.assert_array_equal(others[1][0], plain, strict=True)
    assert shapes(jitted.grids) == [(5, 5, 2 * 4)]


@pytest.mark.parametrize(
    ("shape", "channels", "seen"),
    [
        ((7, 7, 20), "auto", (7, 7, 20)),
        ((20, 7, 7), "auto", (7, 7, 20)),
        ((3, 12, 16), "auto", (12, 16, 3)),
        ((30, 16), "auto", (30, 16, 1)),
        ((4, 3, 12, 16), "auto", (12, 16, 12)),
        ((7, 7, 20), "first", (7, 20, 7)),
        ((3, 12, 16), "last", (3, 12, 16)),
    ],
)
def test_where_the_channels_are(shape, channels, seen):
    with make(spaces.Box(0, 1, shape), structured=True, channels=channels) as envs:
        assert envs.obs.shape[1:] == shape
        assert shapes(envs.describe().layout.inputs(envs.obs).pictures) == [seen]


@pytest.mark.parametrize("shape", [(5, 6), (7, 7, 20), (20, 7, 7), (3, 8, 9), (8, 9, 3)])
@pytest.mark.parametrize("stack", [None, 2, 9])
def test_without_structure_pictures_are_read_as_stored_models_expect(shape, stack):
    def channels_last(obs):  # of the first release
        if obs.ndim == 3:
            return obs[..., None]
        if obs.ndim == 5:
            return np.concatenate(list(obs.swapaxes(0, 1)), axis=-1)
        return np.moveaxis(obs, 1, -1) if obs.shape[1] < obs.shape[3] else obs

    with make(spaces.Box(0, 3, shape, np.uint8), frame_stack=stack) as envs:
        obs = play(envs, 2)[-1].next_obs
        (picture,) = envs.describe().layout.inputs(obs).pictures
    np.testing.assert_allclose(255 * picture, channels_last(obs), atol=1e-4)


def test_atari_is_the_same_with_structure():
    with make_envs("Pong-v5", 1, 0) as plain, plain.remake(1, 0, structured=True) as envs:
        assert np.array_equal(plain.obs, envs.obs)
        assert plain.describe().layout == envs.describe().layout
        assert envs.describe().obs.stacked


def test_each_picture_is_resized_and_stacked_and_a_reset_fills_its_stack():
    space = spaces.Dict(a=COLOUR, b=spaces.Box(0, 9, (1, 20, 20)), c=VECTOR)

    def obs(time):
        return {key: np.full(part.shape, time, part.dtype) for key, part in space.items()}

    with make(space, obs=obs, structured=True, frame_size=(6, 4), frame_stack=3) as envs:
        steps, spec = play(envs, 5), envs.describe()
    assert shapes(envs.obs) == {"a": (3, 6, 4, 3), "b": (3, 6, 4, 1), "c": (3,)}
    assert [leaf.stacked for leaf in spec.obs.values()] == [True, True, False]
    stacks = [step.next_obs["b"][0, :, 0, 0, 0].tolist() for step in steps]
    assert stacks == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 1]]
    assert (255 * spec.layout.inputs(steps[2].next_obs).pictures[0][0, 0, 0]).round().tolist() == [
        1
    ] * 3 + [2] * 3 + [3] * 3


def test_grids_are_one_hot_unless_they_are_already():
    with make(spaces.Box(0, 1, (7, 7, 20), np.uint8), structured=True) as envs:
        (grid,) = envs.describe().layout.inputs(envs.obs).grids
        np.testing.assert_array_equal(grid, envs.obs.astype(np.float32), strict=True)
    with make(spaces.Box(-1, 3, (4, 5), np.int64), structured=True) as envs:
        (grid,) = envs.describe().layout.inputs(envs.obs).grids
        np.testing.assert_array_equal(grid, np.eye(5, dtype="f")[envs.obs + 1], strict=True)
        assert "grid of whole numbers from -1 to 3" in envs.protocol


def test_a_guessed_grid_loses_nothing_stays_one_in_remakes_and_can_be_overruled():
    space, values = spaces.Box(0, 255, (7, 7, 3), np.uint8), [3]
    with make(space, obs=lambda _: np.full(space.shape, values[-1]), structured=True) as envs:
        layout = envs.describe().layout
        every_value = np.arange(256, dtype=np.uint8).reshape(-1, 1, 1, 1) + space.low
        assert len(np.unique(layout.inputs(every_value).grids[0][:, 0, 0], axis=0)) == 256
        assert envs.remake(1, 0, grids=()).describe().obs.kind == "picture"
        values.append(200)
        assert envs.remake(1, 0).describe().layout == layout


def test_for_continuous_scripts_pictures_need_structure():
    space = spaces.Dict(depth=spaces.Box(0, 1, (8, 8), np.float64), gear=spaces.Discrete(3))
    with make(space, VECTOR, actions="continuous") as envs:
        assert shapes(envs.obs) == (67,) and envs.obs.dtype == np.float32
    with pytest.raises(UsageError, match="not images"):
        make(COLOUR, VECTOR, actions="continuous")
    with make(NESTED, VECTOR, actions="continuous", structured=True) as envs:
        assert envs.describe().obs["camera"].kind == "picture"


def test_map_obs_keeps_what_is_known_of_each_leaf():
    keywords = dict(structured=True, frame_stack=2)
    with make_envs("user_envs:PictureAndVector", 1, 0, **keywords) as envs:
        envs.map_obs(
            lambda obs: {
                "eye": obs["camera"] / 255,
                "corner": obs["camera"][:, :, :9, :9, 0],
                "flip": obs["flip"],
            }
        )
        spec = envs.describe()
    assert {key: leaf.stacked for key, leaf in spec.obs.items()} == dict(
        corner=True, eye=True, flip=False
    )
    assert shapes(spec.layout.inputs(envs.obs).pictures) == [(9, 9, 2), (64, 64, 6)]


def test_observations_of_no_fixed_size_are_refused():
    with pytest.raises(UsageError, match="items is a Sequence"):
        make(spaces.Dict(items=spaces.Sequence(VECTOR)), structured=True)


@pytest.mark.skipif(not find_spec("minigrid"), reason="needs the dev extra")
def test_the_minigrid_package():

    program = (  # apart, because the package's ids would then be the user's in other tests
        "from frugalrl import make_envs\n"
        "for structured in True, False:\n"
        "    envs = make_envs('minigrid:MiniGrid-Empty-5x5-v0', 1, 0, structured=structured)\n"
        "    envs.step([2])\n"
        "    print(envs.protocol)"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | ENVIRONMENT, text=True
    )
    assert "image: a 7x7x3 uint8 grid" in said
    assert said.count("mission is text, and is left out") == 2
