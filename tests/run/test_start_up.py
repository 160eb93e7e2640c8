import os
from pathlib import Path

import jax
import sign_script
from helpers import ENVIRONMENT, command, summary

import ddpg
from frugalrl import serialize
from frugalrl.algorithm import jitted_init

FLAGS = "--env-id tiny_envs:Aim-v0 --hidden-sizes 4 --learning-starts 8 --total-timesteps 40"
FULLY_OPTIMISED = {"xla_backend_optimization_level": 3}


def run(name, cache_home, script=ddpg, flags=FLAGS):
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env |= ENVIRONMENT | {"XDG_CACHE_HOME": str(Path(cache_home).resolve())}
    _, stderr = command(f"{flags} --run-dir {name}", program=[script.__file__], env=env)
    assert stderr == ""
    return summary(name)


def test_a_second_run_compiles_nothing_new():
    digest = run("first", "cache")["state_digest"]
    compiled = sorted(path.name for path in Path("cache/frugalrl").iterdir())
    assert any(name.startswith("jit_update") for name in compiled)
    assert run("second", "cache")["state_digest"] == digest
    assert sorted(path.name for path in Path("cache/frugalrl").iterdir()) == compiled


def test_a_cache_that_cannot_be_made_is_no_fault():
    Path("a file").touch()
    assert run("run", "a file", sign_script, flags="")["finished"]


def test_the_first_state_has_the_weights_of_a_fully_optimised_call(monkeypatch):
    args = ddpg.Args(env_id="tiny_envs:Aim-v0", hidden_sizes=(4,))
    with ddpg.make_envs(args, num_envs=1, seed=0) as envs:
        spec = envs.describe()
    full = jax.jit(lambda: ddpg.init_state(args, spec)).lower().compile(FULLY_OPTIMISED)
    monkeypatch.delenv("XLA_FLAGS")
    jitted_init.cache_clear()
    quick = jitted_init(ddpg.init_state, args, spec)()
    assert serialize.digest(quick) == serialize.digest(full())
