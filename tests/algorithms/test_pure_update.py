"""An update is a pure function."""

from functools import partial

import compiled_script
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse, summary, train
from trained import CASES, each_case, short_run

import frugalrl
from frugalrl.update import Calls, Update


@frugalrl.jit_update
def update(args, state, batch):
    total = frugalrl.every(2, state["updates"], lambda total: total + batch.sum(), state["total"])
    return {"updates": state["updates"] + 1, "total": total}, batch + total


def first_state():
    return {"updates": jnp.zeros((), int), "total": jnp.zeros(())}


def test_it_gives_the_same_under_scan_vmap_and_without_jit():
    args, batches = parse("--updates-per-call 2"), jnp.arange(1.0, 5).reshape(2, 2)
    step, expected = partial(update, args), [[2, 3], [7, 8]]
    assert jax.lax.scan(step, first_state(), batches)[1].tolist() == expected
    each_alone = jax.vmap(step, in_axes=(None, 0))(first_state(), batches)[1]
    assert each_alone.tolist() == [[2, 3], [6, 7]]
    with jax.disable_jit():
        state, first = step(first_state(), batches[0])
        assert [first.tolist(), step(state, batches[1])[1].tolist()] == expected


def test_only_a_run_counts_it_and_takes_the_old_states_memory():
    step, batch = partial(update, parse("--updates-per-call 2")), np.ones(2, np.float32)
    state, _ = step(first_state(), batch)
    assert step(state, batch)[1].tolist() == step(state, batch)[1].tolist()
    with Calls(update) as calls:
        state, _ = step(state, batch)
        jax.vmap(step, in_axes=(None, 0))(state, np.ones((3, 2), np.float32))
        step(state, batch)
    assert calls.updates == 4
    assert state["total"].is_deleted()


@each_case
def test_each_scripts_update_can_be_mapped_over_seeds_and_scanned(case, monkeypatch):
    """They are only traced, as compiling would take long."""
    (script, env, flags), calls, call = CASES[case], {}, Update.__call__

    def noted(update, args, *given):
        calls[update] = args, jax.eval_shape(lambda *given: given, *given)
        return call(update, args, *given)

    with monkeypatch.context() as patch:
        patch.setattr(Update, "__call__", noted)
        short_run(script, f"user_envs:{env}", flags)
    args, (state, *rest) = calls[script.ALGORITHM.update]

    def twice(state, *rest):
        def once(state, _):
            result = script.ALGORITHM.update(args, state, *rest)
            return result[0] if type(result) is tuple else result, None

        return jax.lax.scan(once, state, length=2)[0]

    seeds = jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype), (state, *rest))
    after = jax.eval_shape(jax.vmap(twice), *seeds)
    assert jax.tree.map(jnp.shape, after) == jax.tree.map(jnp.shape, seeds[0])


def test_a_run_trains_without_jit():
    with jax.disable_jit():
        run = train("--total-timesteps 20", script=compiled_script)
    assert summary(run)["best_eval_return"] == pytest.approx(-((3 * 0.9**20) ** 2), abs=0.01)
