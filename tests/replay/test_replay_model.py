"""The replay against a plain list of whole transitions."""

import itertools
import pickle
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import replay
from frugalrl import replay_disk
from replay import Replay

GAMMA = 0.5
EVENTS = ["step"] * 4 + ["terminated", "truncated", "lost life", "gap"]


@dataclass
class Transition:
    stream: int
    obs: list
    action: int
    reward: float
    next_obs: list
    event: str


class World:
    """Streams of numbered frames, fed both to a replay and to a list."""

    def __init__(self, capacity, stack, **options):
        self.make = partial(Replay, capacity, (stack, 1, 1), np.int32, stacked=True, **options)
        self.replay = self.make(seed=0)
        self.stack, self.log, self.obs, self.frames = stack, [], {}, itertools.count(1)

    def add(self, events):
        self.replay.add(*self.play(events), [stream for stream, _ in events])

    def add_chunk(self, source, steps):
        played = [self.play([((source, row), e) for row, e in enumerate(step)]) for step in steps]
        pack = pickle.loads(pickle.dumps(self.replay.packer()))
        chunk = pickle.loads(pickle.dumps(pack(played, sum(map(len, steps)))))
        self.replay.add_chunk(chunk, source)

    def play(self, events):
        new = []
        for stream, event in events:
            obs = self.obs.pop(stream, None) or [next(self.frames)] * self.stack
            next_obs = [*obs[1:], next(self.frames)]
            if event == "step":
                self.obs[stream] = next_obs
            elif event == "lost life":
                self.obs[stream] = [*next_obs[1:], next(self.frames)]
            index = len(self.log) + len(new)
            new.append(Transition(stream, obs, index, index % 7 - 3, next_obs, event))
        self.log += new
        return (
            np.array([t.obs for t in new])[..., None, None],
            [t.action for t in new],
            [t.reward for t in new],
            np.array([t.next_obs for t in new])[..., None, None],
            [t.event in ("terminated", "lost life") for t in new],
            [t.event == "truncated" for t in new],
        )

    def restart(self, path, continues=False):
        """The streams go on from the same observations. Only if asked may a window join them."""
        self.replay = self.make()
        self.replay.load(path)
        if continues:
            self.replay.continue_episodes()
            return
        for newest in {transition.stream: transition for transition in self.log}.values():
            newest.event = "gap" if newest.event == "step" else newest.event

    def window(self, index, length):
        window = []
        for transition in self.log[index:]:
            if transition.stream == self.log[index].stream:
                window.append(transition)
                if len(window) == length or transition.event != "step":
                    break
        return window, window[-1].event in ("terminated", "lost life")

    def check(self, length, draws):
        held = range(len(self.log))[-self.replay.capacity :]
        assert len(self.replay) == len(held)
        batch = self.replay.sample(draws, n_step=length, gamma=GAMMA)
        for row, index in enumerate(batch.indices):
            assert index in held
            window, terminal = self.window(index, length)
            assert batch.obs[row].ravel().tolist() == window[0].obs
            assert batch.next_obs[row].ravel().tolist() == window[-1].next_obs
            assert batch.actions[row] == window[0].action
            assert batch.rewards[row] == sum(GAMMA**k * t.reward for k, t in enumerate(window))
            assert batch.discounts[row] == (0 if terminal else GAMMA ** len(window))

        pieces = self.replay.sample_sequences(draws, length)
        for row, index in enumerate(pieces.indices):
            window, terminal = self.window(index, length)
            padding = length - len(window)
            obs = [t.obs for t in window] + [window[-1].next_obs] * (padding + 1)
            assert pieces.obs[row, ..., 0, 0].tolist() == obs
            assert pieces.actions[row, : len(window)].tolist() == [t.action for t in window]
            assert pieces.rewards[row].tolist() == [t.reward for t in window] + [0] * padding
            assert pieces.mask[row].tolist() == [True] * len(window) + [False] * padding
            assert pieces.terminated[row] == terminal
        return set(batch.indices) == set(held)


CASES = dict(
    capacity=st.integers(1, 60),
    stack=st.sampled_from([1, 2, 4, 14, 30]),  # some span several blocks
    length=st.integers(1, 6),
    compress=st.booleans(),
    alpha=st.sampled_from([0, 0.6]),
    calls=st.lists(
        st.lists(
            st.tuples(st.sampled_from([0, 0, 0, 1, 1, 2]), st.sampled_from(EVENTS)),
            min_size=1,
            max_size=8,
        ),
        min_size=10,
        max_size=40,
    ),
)


@settings(max_examples=50)
@given(**CASES)
def test_replay_agrees_with_a_list(capacity, stack, length, compress, alpha, calls):
    world = World(capacity, stack, compress=compress, alpha=alpha)
    for events in calls:
        world.add(events)
        world.check(length, draws=12)


@settings(max_examples=20)
@given(**CASES, random=st.randoms(use_true_random=False), in_blocks=st.booleans())
def test_saves_and_restarts_agree_with_a_list(
    capacity, stack, length, compress, alpha, calls, random, in_blocks
):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "SPILL_BYTES", 100)
        patch.setattr(replay_disk, "RESIDENT_BYTES", 300)
        patch.setattr(replay, "_SMALL_FRAME", 0 if in_blocks else 100)
        world, path = World(capacity, stack, compress=compress, alpha=alpha), Path(folder, "save")
        world.replay.keep_in(path.parent / "files")
        for events in calls:
            world.add(events)
            if (chance := random.random()) < 0.3:
                needed = world.replay.save(path)
                for spare in set(path.resolve().parent.glob("files/*")) - set(needed):
                    spare.unlink()
            if chance < 0.2:
                world.restart(path, continues=random.random() < 0.7)
            world.check(length, draws=12)


@settings(max_examples=20)
@given(
    **{name: CASES[name] for name in ("stack", "length", "compress", "alpha")},
    capacity=st.integers(30, 90),
    rows=st.integers(1, 2),
    sources=st.lists(st.sampled_from("aaabbc"), min_size=8, max_size=20),
    random=st.randoms(use_true_random=True),
    in_blocks=st.booleans(),
)
def test_chunks_from_several_sources_agree_with_a_list(
    capacity, stack, length, compress, alpha, rows, sources, random, in_blocks
):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "SPILL_BYTES", 100)
        patch.setattr(replay, "_SMALL_FRAME", 0 if in_blocks else 100)
        world, path = World(capacity, stack, compress=compress, alpha=alpha), Path(folder, "save")
        world.replay.keep_in(path.parent / "files")
        for source in sources:
            steps = [random.choices(EVENTS, k=rows) for _ in range(random.randint(1, 15))]
            world.add_chunk(source, steps)
            if (chance := random.random()) < 0.2:
                world.replay.save(path)
            if chance < 0.1:
                world.restart(path)
            if chance > 0.8:
                world.add([(0, "step")])
            world.check(length, draws=12)


def test_the_frames_of_overwritten_chunks_and_of_lost_sources_are_freed():
    world, sizes = World(60, 4, compress=True), []
    for number in range(200):
        world.add_chunk(number // 3, [["step", "step"]] * 10)
        sizes.append(world.replay.nbytes)
    assert max(sizes[100:]) < 1.2 * max(sizes[:20])


def test_a_chunk_that_does_not_suit_the_replay_is_refused():
    world = World(4, 2)
    with pytest.raises(ValueError, match="a chunk of 5 does not fit"):
        world.add_chunk("a", [["step"]] * 5)
    chunk = world.replay.packer()([world.play([(0, "step")])], 1)
    with pytest.raises(ValueError, match="the chunk holds"):
        World(4, 3).replay.add_chunk(chunk, "a")
    assert len(world.replay) == 0


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("episode_length", [1, 2, 7])
def test_every_stack_is_what_the_actor_saw_as_the_ring_wraps(num_envs, episode_length):
    world = World(capacity=10, stack=4)
    for time in range(1, 38):
        event = "step" if time % episode_length else "terminated"
        world.add([(stream, event) for stream in range(num_envs)])
        drew_every_transition = world.check(length=3, draws=200)
        assert drew_every_transition
