"""A3C's parts against values worked out by hand, and its density models against plain ones."""

import math
from collections import Counter, defaultdict
from fractions import Fraction
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import parse

import a3c_pseudocount as a3c
from frugalrl import ArraySpec, Layout, Spec, Step
from frugalrl.envs.observations import image_spec


def count_from(before, after):
    return float(before * (1 - after) / (after - before)) if after > before else math.inf


class PlainHistogram:
    """In exact fractions, a pixel at a time."""

    def __init__(self):
        self.counts, self.seen = Counter(), 0

    def density(self, frame):
        prior = Fraction(a3c.Histogram.PRIOR)
        return math.prod(
            (self.counts[at, value // 2] + prior) / (self.seen + 128 * prior)
            for at, value in np.ndenumerate(frame)
        )

    def learn(self, frame):
        before = self.density(frame)
        self.counts.update((at, value // 2) for at, value in np.ndenumerate(frame))
        self.seen += 1
        return count_from(before, self.density(frame))


class PlainNode:
    """As in the paper: two weights, whose sum is the probability of all that the node has seen."""

    def __init__(self):
        self.counts, self.stay, self.split = Counter(), 0.5, 0.5
        self.children = defaultdict(PlainNode)

    def predict(self, level, context, switch_rate=None):
        """With a switch rate, it learns too."""
        predicted = own = (self.counts[level] + 1 / 8) / (self.counts.total() + 1)
        if context:
            deeper = self.children[context[0]].predict(level, context[1:], switch_rate)
            stay, split = self.stay * own, self.split * deeper
            predicted = (stay + split) / (self.stay + self.split)
            if switch_rate:
                self.stay = (1 - switch_rate) * stay + switch_rate * split
                self.split = (1 - switch_rate) * split + switch_rate * stay
        self.counts[level] += bool(switch_rate)
        return predicted


class PlainCTS:
    def __init__(self):
        self.trees, self.seen = defaultdict(PlainNode), 0

    def density(self, frame, switch_rate=None):
        levels, density = {at: value // 32 for at, value in np.ndenumerate(frame)}, 1
        for (y, x), level in levels.items():
            around = [(y, x - 1), (y - 1, x), (y - 1, x - 1), (y - 1, x + 1)]
            density *= self.trees[y, x].predict(
                level, [levels.get(at, 0) for at in around], switch_rate
            )
        return density

    def learn(self, frame):
        self.seen += 1
        return count_from(self.density(frame, 1 / (self.seen + 1)), self.density(frame))


def some_frames(count, shape=(3, 4)):
    """A few scenes that recur, each time with a pixel changed."""
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(3, *shape))[rng.integers(3, size=count)]
    for frame in frames[::2]:
        frame.flat[rng.integers(frame.size)] = rng.integers(256)
    return frames


@pytest.mark.parametrize(("fast", "plain"), [(a3c.Histogram, PlainHistogram), (a3c.CTS, PlainCTS)])
def test_density_models_count_as_plain_ones_do(fast, plain):
    fast, plain = fast((3, 4)), plain()
    counts = np.array([(fast.learn(frame), plain.learn(frame)) for frame in some_frames(120)])
    np.testing.assert_allclose(*counts.T, rtol=1e-9)
    assert counts.min() < 1e-3
    assert 1 < np.median(counts[-20:]) < math.inf


@pytest.mark.parametrize("model", [a3c.Histogram, a3c.CTS])
def test_a_frame_seen_alone_has_a_count_that_grows_and_a_new_one_has_less(model):
    model, (frame, other) = (
        model((42, 42)),
        np.random.default_rng(0).integers(256, size=(2, 42, 42)),
    )
    counts = [model.learn(frame) for _ in range(300)]
    assert (np.diff(counts[1:]) >= 0).all()
    assert counts[0] < 1e-9 < counts[100] < counts[-1] < math.inf
    assert model.learn(other) < 1e-9


def test_the_histogram_stays_exact_after_100_million_frames():
    fast, plain, frames = a3c.Histogram((3, 4)), PlainHistogram(), some_frames(4)
    fast.seen = plain.seen = 10**8
    for frame, times in zip(frames, [10**8 - 1007, 1000, 6, 1], strict=True):
        for pixel, (at, value) in enumerate(np.ndenumerate(frame)):
            plain.counts[at, value // 2] += times
            fast.counts[value // 2 * frame.size + pixel] += times
    for frame in frames:
        assert fast.learn(frame) == pytest.approx(plain.learn(frame), rel=1e-9)


def test_cts_stays_exact_after_100_million_frames():
    model, frame = a3c.CTS((42, 42)), np.zeros((42, 42), int)
    model.learn(frame)
    model.counts *= 10**8
    model.seen *= 10**8
    before, after = (math.log1p(-7 / 8 / (10**8 + n)) * frame.size for n in (1, 2))
    expected = (
        math.exp(before) * -math.expm1(after) / (math.exp(before) * math.expm1(after - before))
    )
    assert model.learn(frame) == pytest.approx(expected, rel=1e-7)


def test_pseudo_count_by_hand():
    # 3 of 10, and then 4 of 11.
    assert a3c.pseudo_count(math.log(4 / 11 / 0.3), math.log(4 / 11)) == pytest.approx(3)
    assert a3c.pseudo_count(5000, -9000) == 0
    assert a3c.pseudo_count(-1e-9, -1) == math.inf


def layout_of(pictures, channel_axes, stacked=False):
    return Layout((((), image_spec(pictures, channel_axes, stacked)),))


def test_the_density_models_see_the_newest_frame_grey_and_small():
    stack = np.zeros((1, 4, 84, 84), np.uint8)
    stack[0, :3], stack[0, 3, :2, 2:4] = 9, [[255, 255], [250, 0]]
    (frame,) = a3c.small_frames(layout_of(stack, (0,), stacked=True), stack)
    assert (frame.shape, frame[0, 1], frame.sum()) == ((42, 42), 190, 190)
    colour = np.full((1, 10, 100, 3), [30, 60, 0], np.uint8)
    grey = a3c.small_frames(layout_of(colour, (2,)), colour)
    assert np.array_equal(grey, np.full((1, 10, 33), 30))


def test_returns_end_at_death_and_go_on_from_a_value_at_a_time_limit():
    rewards = np.array([[1, 1, 1], [2, 2, 2], [4, 4, 4]])
    ends = [[False] * 3, [False, True, True], [False] * 3]
    end_values = np.array([[9, 9, 9], [9, 0, 20], [8, 8, 8]])
    returns = a3c.discounted(rewards, 0.5, ends, end_values)
    assert returns.T.tolist() == [[4, 6, 8], [2, 2, 8], [7, 12, 8]]


def test_the_loss_and_its_gradient_by_hand():
    def model(params):
        return SimpleNamespace(outputs=lambda _: params)

    logits, values = np.log([[0.25, 0.75], [0.5, 0.5], [0.9, 0.1]]), np.array([1.0, 2.0, 7.0])
    batch = a3c.Batch(None, np.array([1, 0, 0]), np.array([3.0, 1.0, 0.0]), np.array([1.0, 1, 0]))
    args = parse("--ent-coef 0.1 --vf-coef 0.5", a3c)
    (loss, parts), (_, by_values) = jax.value_and_grad(a3c.a3c_loss, has_aux=True)(
        (logits, values), args, SimpleNamespace(replace=model, reward_unit=1), batch
    )
    policy_loss, entropy = -2 * math.log(0.75) + math.log(0.5), 0.562335 + 0.693147
    assert parts == pytest.approx(
        {"losses/policy_loss": policy_loss, "losses/value_loss": 2.5, "losses/entropy": entropy},
        rel=1e-5,
    )
    assert loss == pytest.approx(policy_loss + 1.25 - 0.1 * entropy, rel=1e-5)
    assert by_values.tolist() == [-1, 0.5, 0]  # none of it through the policy loss


def test_the_shared_rmsprop_and_the_pixel_statistics_by_hand():
    flags = "--hidden-sizes 1 --max-grad-norm 0 --total-timesteps 80 --learning-rate 0.1"
    args = parse(f"{flags} --bonus-beta 0", a3c)
    obs = np.array([[[0], [2]], [[4], [10]]], np.float32)
    spec = Spec(ArraySpec((1,)), obs[0, :1], ArraySpec((), np.int32), 2, None)
    first = a3c.init_state(args, spec)
    grads = jax.tree.map(lambda x: np.full_like(x, 3), first.model.params)
    second = a3c.update(args, first, grads, obs[0], np.zeros(2))
    third = a3c.update(args, second, grads, obs[1], np.zeros(2))
    assert [state.updates for state in (first, second, third)] == [0, 1, 2]
    model = third.model
    change = -0.1 * 3 / math.sqrt(0.09 + 0.1) - 0.05 * 3 / math.sqrt(0.99 * 0.09 + 0.09 + 0.1)
    for old, new in zip(*map(jax.tree.leaves, (first.model.params, model.params)), strict=True):
        np.testing.assert_allclose(new - old, change, rtol=1e-5)
    assert (model.pixel_mean.item(), model.pixel_var.item()) == pytest.approx((4, 14))


def samples_of(rounds, flags=""):
    """For each round, the return of each step that is learned from. The steps count from 0.

    A round is a string: `!` for a highscore, `x` for a lost life. Each step pays 1, gamma is 0.5,
    and every value is 4. So n steps and then a value are worth 2 + 2 / 2^n.
    """
    args = parse(f"--env-id tiny_envs:Const-v0 --bonus-beta 0 --gamma 0.5 {flags}", a3c)
    with a3c.make_envs(args, num_envs=1, seed=0) as envs:
        worker = a3c.init_worker(args, envs, 0)
    no, time = np.zeros(1, bool), iter(range(100))
    for marks in rounds:
        played = [
            a3c.Transition(
                step=Step(np.array([next(time)]), [0], None, None, no, no, []),
                next_values=np.full(1, 4.0),
                is_highscore=[mark == "!"],
                lost_life=[mark == "x"],
            )
            for mark in marks
        ]
        samples = a3c.make_samples(args, worker, played, np.ones((len(marks), 1)))
        yield sorted((obs, float(paid)) for obs, _, paid in samples)


def worth(*steps):
    """Steps in a row that share one return."""
    return [(step, 2 + 2 / 2 ** (steps[-1] - step + 1)) for step in steps]


def test_a_highscore_learns_from_its_history_as_one_return():
    first, second, third = samples_of(["...", ".!.", "..!"])
    assert first == worth(0, 1, 2)
    assert second == worth(0, 1, 2, 3, 4) + worth(5)
    assert third == worth(5, 6, 7, 8)  # the history was cleared by its use


def test_a_history_has_its_length_and_ends_at_a_lost_life():
    assert list(samples_of(["...", "..!"], "--history-length 4"))[1] == worth(2, 3, 4, 5)
    assert list(samples_of([".x.", "!.."]))[1] == worth(2, 3) + worth(4, 5)
    assert list(samples_of(["..!."], "--history-length 2")) == [
        worth(0, 1, 2, 3)[:1] + worth(1, 2) + worth(3)
    ]


def test_the_imitation_loss_and_its_gradient_by_hand():
    def model(params):
        return SimpleNamespace(outputs=lambda _: params)

    logits, values = np.log([[0.25, 0.75], [0.5, 0.5], [0.9, 0.1]]), np.array([1.0, 2.0, 7.0])
    batch = SimpleNamespace(obs=None, actions=np.array([1, 0, 0]), rewards=np.array([1.5, 9, 6]))
    args = parse("--imitation-vf-coef 0.1", a3c)
    (by_logits, by_values), advantages = jax.grad(a3c.imitation_loss, has_aux=True)(
        (logits, values), args, SimpleNamespace(replace=model, reward_unit=1), batch
    )
    assert advantages.tolist() == [0.5, 1, 0]
    np.testing.assert_allclose(by_logits, [[0.125, -0.125], [-0.5, 0.5], [0, 0]], atol=1e-6)
    np.testing.assert_allclose(by_values, [-0.05, -0.1, 0], atol=1e-6)


def trails_of(rounds, flags=""):
    """The kept steps with their returns. `$` scores, `x` loses a life and `.` only gets a bonus.

    Each step pays 1 with its bonus, gamma is 0.5 and every value is 4, as in `samples_of`.
    """
    args = parse(f"--env-id tiny_envs:Const-v0 --bonus-beta 0 --gamma 0.5 {flags}", a3c)
    with a3c.make_envs(args, num_envs=1, seed=0) as envs:
        worker = a3c.init_worker(args, envs, 0)
    no, time, kept = np.zeros(1, bool), iter(range(100)), []
    for marks in rounds:
        played = []
        for mark, now in zip(marks, time, strict=False):
            step = Step(np.array([now]), [0], [mark == "$"], np.array([now + 1]), no, no, [])
            played.append(a3c.Transition(step, np.full(1, 4.0), no, lost_life=[mark == "x"]))
        kept += a3c.scoring_trajectories(args, worker, played, np.ones((len(marks), 1)))
    return [list(zip(obs, returns, strict=True)) for obs, _, returns, *_ in kept]


def test_only_lives_that_scored_are_kept_and_each_as_one_return():
    assert trails_of([".x.", "$..", "x.x", "$.."]) == [worth(2, 3, 4, 5, 6)]


def test_a_long_life_is_cut_where_a_round_ends():
    trails = trails_of(["$..", "...", "...", "...", "$x"], "--trail-length 4")
    assert trails == [worth(*range(6)), worth(12, 13)]


@pytest.mark.parametrize("count", [1, 4, 5, 11])
def test_batches_have_one_size_and_hold_each_sample_once(count):
    batches = a3c.in_batches([(np.full(2, n), n % 2, np.float32(n)) for n in range(count)], 4)
    assert {tuple((x.shape, x.dtype) for x in batch) for batch in batches} == {
        (((4, 2), np.dtype(int)), ((4,), np.dtype("i4")), *[((4,), np.dtype("f4"))] * 2)
    }
    kept = np.concatenate([batch.returns[batch.weights == 1] for batch in batches])
    assert kept.tolist() == list(range(count))
