"""What a loop asks of an accelerator, for which the CPU stands in."""

from collections import Counter, namedtuple
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import parse
from trained import saved_state, short_run
from watching import compilations, watched

import dqn_atari
import frugalrl
import sac


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def jitted_calls(run):
    """By name, in the trace of --profile."""
    (file,) = Path(run).glob("profile/**/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    events = (event for plane in planes for line in plane.lines for event in line.events)
    return Counter(event.name for event in events if event.name.startswith("PjitFunction"))


@pytest.mark.parametrize(
    ("script", "env", "flags", "acting", "uploads_to_act"),
    [
        (dqn_atari, "CartPole-v1", "--max-hold 1 --target-network-frequency 1000", "explore", 3),
        (sac, "Pendulum-v1", "--updates-per-step 0.125 --updates-per-call 1", "sample_actions", 2),
    ],
)
def test_an_iteration_is_a_call_to_act_and_a_call_to_learn_with_one_upload(
    script, env, flags, acting, uploads_to_act, as_on_a_gpu
):
    with watched(warm=160, counted=240) as seen:
        short_run(script, env, f"{flags} --total-timesteps 248 --profile")
    assert seen.calls == 10
    assert seen.transfers == 10 * (uploads_to_act + 1)
    calls = jitted_calls("run")
    assert calls.keys() == {f"PjitFunction({acting})", "PjitFunction(update)"}
    assert len(set(calls.values())) == 1
    assert all(np.isfinite(array).all() for array in saved_state("run").values())


def test_a_packed_batch_arrives_as_jit_would_have_sent_it(as_on_a_gpu):
    @frugalrl.jit_update
    def update(args, state, batch):
        return state, batch

    batch = namedtuple("Batch", "obs numbers")(
        obs={"image": np.full((2, 3), 200, np.uint8), "mask": np.array([True, False]), "no": None},
        numbers=[
            np.array([[0.1, np.nan, -np.inf], [1e-30, 2, 3]]).T,
            np.zeros((2, 0), np.float32),
            np.array([-1, 2**31 - 1]),
            np.array(7, np.uint32),
            np.ones(2**17, np.float32),  # large
            jax.numpy.arange(2.0),
            0.5,
        ],
    )
    _, arrived = update(parse(), 0, batch)
    wanted = jax.jit(lambda batch: batch)(batch)
    assert jax.tree.structure(arrived) == jax.tree.structure(wanted)
    for ours, theirs in zip(jax.tree.leaves(arrived), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_the_memory_plan_compiles_the_packed_update_that_will_run(as_on_a_gpu):
    @frugalrl.jit_update
    def update(args, state, batch):
        return state + batch["rewards"].sum() * batch["actions"].sum()

    args, state = parse(), jax.numpy.zeros(())
    batch = {"rewards": np.array([1.0, 2.0]), "actions": np.array([3, 4])}
    update.lower(args, state, jax.eval_shape(lambda: jax.tree.map(np.asarray, batch))).compile()
    with compilations() as events:
        assert update(args, state, batch).item() == 21
    assert events == []
