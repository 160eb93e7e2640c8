"""Random shifts of the images, in DQN's updates and in PPO's self-imitation."""

import jax
import numpy as np
import pytest
from helpers import parse

import dqn_atari as dqn
import ppo
from frugalrl import ArraySpec, Spec
from frugalrl.envs.observations import spec_by_shape
from replay import Batch

ROWS = 1000
LINEAR = "--conv-channels --conv-kernels --conv-strides --hidden-sizes --no-normalize-pixels"
DOTS = np.zeros((ROWS, 1, 3), np.uint8)  # each has one white pixel, in the middle
DOTS[:, 0, 1] = 255


def spec_of(obs):
    action = ArraySpec((), np.int32)
    return Spec(spec_by_shape(obs, "auto", structured=False), obs[:1], action, 2, None, (2,))


def dense(kernel):
    return {"kernel": np.float32(kernel), "bias": np.zeros(len(kernel[0]), np.float32)}


@pytest.mark.parametrize("script", [dqn, ppo])
def test_half_of_the_images_are_shifted_to_any_offset_with_zeros_at_the_edges(script):
    pictures = np.tile(np.arange(1.0, 26).reshape(1, 5, 5, 1), (ROWS, 1, 1, 2))
    shifted = np.asarray(script.shift_at_random(jax.random.key(0), pictures, 1))
    assert set(shifted[:, 2, 2, 0]) == {7, 8, 9, 12, 13, 14, 17, 18, 19}
    assert set(shifted[:, 0, 0, 0]) == {0, 1, 2, 6, 7}
    assert np.mean(shifted[:, 2, 2, 0] == 13) == pytest.approx(1 / 2 + 1 / 18, abs=0.05)
    assert np.array_equal(shifted[..., 0], shifted[..., 1])  # a stack's frames move together


def test_dqn_shifts_anew_in_each_early_update_but_not_for_targets_or_acting():
    shifts = "--max-shift 1 --shift-steps 16 --train-frequency 8"  # two updates
    args = parse(f"{LINEAR} --no-dueling --no-normalize-rewards --learning-rate 1e-9 {shifts}")
    state = dqn.init_state(args, spec_of(DOTS))
    params = {"params": {"Dense_0": dense([[1, 0], [2, 0], [4, 0]])}}
    state = state.replace(model=state.model.replace(params=params), target_params=params)
    assert set(state.model.q_values(DOTS)[:, 0].tolist()) == {2}

    ones = np.ones(ROWS, np.float32)
    batch = Batch(DOTS, np.zeros(ROWS, int), 8 * ones, ones, DOTS, ones, np.arange(ROWS))
    state, first, _ = dqn.update(args, state, batch)
    state, second, _ = dqn.update(args, state, batch)
    _, third, _ = dqn.update(args, state, batch)
    # The target is 8 + 2. The dot is worth 1, 2 or 4, and 0 once it has left the picture.
    assert set(first.round().tolist()) == set(second.round().tolist()) == {6, 8, 9, 10}
    assert np.mean(first.round() != second.round()) > 0.3
    assert set(third.round().tolist()) == {8}


@pytest.mark.parametrize(
    ("max_shift", "mean_square"), [(0, 64), (1, 32 + (81 + 64 + 36 + 600) / 18)]
)
def test_ppo_imitates_shifted_images(max_shift, mean_square):
    """The return is 10, and the dot is worth what it is above. Both actions are as likely."""
    flags = f"{LINEAR} --imitation-coef 1e-6 --imitation-vf-coef 2e6 --imitation-steps 128"
    args = parse(f"{flags} --max-shift {max_shift}", ppo)
    model = ppo.init_state(args, spec_of(DOTS)).model
    params = {"params": {"Dense_0": dense([[0, 0]] * 3), "Dense_1": dense([[1], [2], [4]])}}
    ones, carry = np.ones(ROWS, np.float32), ppo.init_carry(args, ROWS)
    steps = ppo.Transition(DOTS, ones > 0, carry, np.zeros((ROWS, 1), int), *[ones] * 4)
    samples = ppo.Samples(steps, advantages=ones, returns=10 * ones)
    loss = ppo.imitation_loss(params, args, model, samples, jax.random.key(0))
    assert loss == pytest.approx(mean_square, rel=0.03)
