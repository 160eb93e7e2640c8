"""What a checkpoint keeps of a script's own objects."""

import collections
import dataclasses
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from frugalrl import Step, UsageError
from frugalrl.serialize import ObjectStore


class Noise:
    def __init__(self, rng):
        self.rng = rng

    def __call__(self):
        return self.rng.random()


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: float


def through_a_file(saved, fresh):
    ObjectStore("actor", saved).save(Path("actor.npz"))
    ObjectStore("actor", fresh).load(Path("actor.npz"))
    return fresh


@pytest.mark.parametrize(
    "value",
    [
        None,
        -np.inf,
        2**80,
        "text",
        b"\x00\xff",
        np.float32(0.1),
        np.True_,
        np.arange(6, dtype="u1").reshape(2, 3),
        np.array(["a", "bc"]),
        (1, [2.5, None]),
        {(0, 1): 3, b"frame": 4},
        {1, 2},
        collections.deque([1, 2], maxlen=2),
        collections.Counter(a=2),
        collections.OrderedDict(b=1, a=2),
        SimpleNamespace(a=1),
        Point(0.5),
        Step(*range(7)),
        optax.ScaleByAdamState(1, 2, 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_field_that_began_as_none_comes_back_with_its_type(value):
    loaded = through_a_file(SimpleNamespace(field=value), SimpleNamespace(field=None)).field
    assert (type(loaded), repr(loaded)) == (type(value), repr(value))


def test_jax_arrays_keys_and_a_step_with_columns_come_back():
    step = Step(*range(7)).with_columns(extra=8)
    saved = [jnp.array([1.5], jnp.bfloat16), jax.random.key(3), step]
    half, key, loaded_step = through_a_file(saved, [])
    assert (half.dtype, half.tolist()) == (jnp.bfloat16, [1.5])
    assert jax.random.uniform(key) == jax.random.uniform(saved[1])
    assert loaded_step._asdict() == step._asdict()


def test_generators_go_on_and_stay_shared_and_code_stays_as_the_script_made_it():
    def make():
        rng = np.random.default_rng(0)
        return SimpleNamespace(
            rng=rng,
            noise=Noise(rng),
            python=random.Random(0),
            visits=collections.defaultdict(int),
            act=jax.jit(jnp.tanh),
            network=nn.Dense(2),
            optimizer=optax.adam(1e-3),
        )

    saved, fresh = make(), make()
    saved.visits[saved.noise(), saved.python.random()] += 1
    act = fresh.act
    through_a_file(saved, fresh)
    assert (fresh.noise(), fresh.python.random()) == (saved.noise(), saved.python.random())
    assert fresh.rng is fresh.noise.rng
    assert fresh.visits == saved.visits
    assert fresh.visits["new"] == 0
    assert fresh.act is act
    assert callable(fresh.optimizer.update)


@pytest.mark.parametrize(
    "make", [threading.Lock, lambda: iter([]), lambda: np.array([None]), lambda: Path("a")]
)
def test_anything_else_is_refused_by_name(make):
    with pytest.raises(UsageError, match=r"actor\.inner\[1\] cannot be saved"):
        ObjectStore("actor", SimpleNamespace(inner=[0, make()]))


def test_a_late_function_a_cycle_and_a_bare_array_are_refused():
    store = ObjectStore("actor", actor := SimpleNamespace(late=None))
    for value in (jnp.tanh, actor):
        actor.late = value
        with pytest.raises(UsageError, match=r"actor\.late cannot be saved"):
            store.save(Path("actor.npz"))
    with pytest.raises(UsageError, match="counts is a ndarray, which cannot be loaded in place"):
        ObjectStore("counts", np.zeros(2))
