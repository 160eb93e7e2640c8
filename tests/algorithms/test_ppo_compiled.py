"""ppo_compiled.py, and the runs of several seeds in one program."""

import math
import os
import random
import signal
import time
from pathlib import Path

import batched_envs
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from helpers import (
    ENVIRONMENT,
    ROOT,
    checkpoints,
    column,
    command,
    parse,
    rows,
    run_main,
    start,
    stopped_at,
    summary,
    train,
    wait_for,
    wandb_rows,
)

import frugalrl
import ppo
import ppo_compiled
from frugalrl import EnvStep, UsageError, serialize, system
from frugalrl.algorithm import build_envs

SMALL = (
    "--env-id batched_envs:Sign --mlp-sizes --num-envs 8 --num-steps 8 --num-minibatches 2 "
    "--update-epochs 2 --learning-rate 0.05 --total-timesteps 1024 --log-interval 128"
)
PROGRAM = [str(ROOT / "ppo_compiled.py")]


def run(flags="", run_dir="run"):
    return train(f"{SMALL} {flags}", run_dir, ppo_compiled)


def digests(folder):
    return [summary(seed)["state_digest"] for seed in sorted(Path(folder).glob("*seed=*"))]


def weights(folder):
    arrays = serialize.read_arrays(Path(folder) / "final_model.npz")
    return np.concatenate([x.ravel() for name, x in arrays.items() if name.startswith("params")])


# The maths


def test_the_loss_and_its_gradient_are_those_of_ppo_py():
    flags = "--env-id batched_envs:Sign --mlp-sizes 4 3 --ent-coef 0.1"
    ours, theirs = parse(flags, ppo_compiled), parse(flags, ppo)
    our_spec, their_spec = (
        build_envs(script.make_envs, args, 1, 0).describe()
        for script, args in [(ppo_compiled, ours), (ppo, theirs)]
    )
    rng = np.random.default_rng(0)
    obs = np.float32(rng.normal(5, 2, (32, 2)))
    actions, (noise, advantages, returns) = rng.integers(2, size=32), rng.normal(size=(3, 32))
    log_probs = math.log(0.5) + 0.3 * noise

    @jax.jit
    def both(key):
        model = ppo_compiled.init_state(ours, our_spec).model
        params = jax.tree.map(lambda x: x + 0.3 * jax.random.normal(key, x.shape), model.params)
        model = model.replace(obs_moments=model.obs_moments.including(obs))
        samples = ppo_compiled.Samples(obs, actions, log_probs, advantages, returns)
        other = ppo.update_statistics(ppo.init_state(theirs, their_spec).model, obs)
        carry, starts = ppo.init_carry(theirs, 32), np.zeros(32, bool)
        steps = ppo.Transition(obs, starts, carry, actions[:, None], log_probs, None, None, None)
        return (
            jax.value_and_grad(ppo_compiled.ppo_loss, has_aux=True)(params, ours, model, samples),
            jax.value_and_grad(ppo.ppo_loss, has_aux=True)(
                params, theirs, other, ppo.Samples(steps, advantages, returns), 0.0
            ),
        )

    ((loss, metrics), grads), ((their_loss, _), their_grads) = both(jax.random.key(0))
    assert 0 < metrics["losses/clipfrac"] < 1
    assert loss == pytest.approx(their_loss.item(), rel=1e-5)
    assert all(np.abs(leaf).max() > 1e-4 for leaf in jax.tree.leaves(grads))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), grads, their_grads)


def test_a_time_limit_bootstraps_and_a_terminal_state_does_not():
    """The TD errors are 1 + 0.5 * 4 - 2 = 1, and -1 at a terminal state."""
    terminated, truncated = (
        np.array([[0, 0, 0], [0, 1, 0], [0, 0, 0]], bool),
        np.zeros((3, 3), bool),
    )
    truncated[1, 2] = True
    ones = jnp.ones((3, 3))
    steps = EnvStep(None, ones, None, terminated, truncated, None, None, {})
    args = parse("--gamma 0.5 --gae-lambda 1", ppo_compiled)
    advantages = ppo_compiled.gae(args, steps, 2 * ones, 4 * ones)
    assert advantages.T.tolist() == [[1.75, 1.5, 1], [0.5, -1, 1], [1.5, 1, 1]]


def test_the_gaussian():
    gaussian = ppo_compiled.Gaussian(jnp.array([[1.0, 0]]), jnp.log(jnp.array([[2.0, 1]])))
    assert gaussian.sample(jnp.array([[1.0, -2]])).tolist() == [[3, -2]]
    peak = -math.log(2 * math.pi) - math.log(2)
    assert gaussian.log_prob(jnp.array([[3.0, -2]])).item() == pytest.approx(peak - 0.5 - 2)
    assert gaussian.entropy().item() == pytest.approx(1 - peak)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_patches_make_a_convolution(stride):
    class Layer(ppo_compiled.nn.Module):
        @ppo_compiled.nn.compact
        def __call__(self, x):
            return ppo_compiled.conv(x, 2, stride)

    rng = np.random.default_rng(0)
    x, kernel = np.float32(rng.normal(size=(1, 4, 5, 3))), np.float32(rng.normal(size=(3, 3, 3, 2)))
    params = {"params": {"Dense_0": {"kernel": kernel.reshape(27, 2), "bias": np.zeros(2)}}}
    axes = ("NHWC", "HWIO", "NHWC")
    wanted = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, [(1, 1)] * 2, None, None, axes)
    np.testing.assert_allclose(jax.jit(Layer().apply)(params, x), wanted, atol=1e-5)


# Runs


def test_each_seed_is_an_ordinary_run_that_learns_as_it_would_alone(capsys):
    run("--num-seeds 3 --seed 4 --eval-interval 512")
    assert "Finished 3 of 3 seeds" in capsys.readouterr().out
    assert len(set(digests("run"))) == 3
    for seed in (4, 5, 6):
        result = frugalrl.read(f"run/seed={seed}")
        assert result.config["settings"]["seed"] == seed
        assert (result.summary["global_step"], result.summary["updates"]) == (1024, 16)
        assert result.steps["eval/episodic_return"].tolist() == [512, 1024]
        assert result.metrics["eval/episodic_return"][-1] > 4
        assert set(result.metrics["eval/episodic_length"]) == {5}
        ends = np.repeat(np.arange(40, 1024, 40), 8)  # eight environments end together
        assert result.steps["charts/episodic_return"].tolist() == ends.tolist()

    alone = run("--seed 5 --eval-interval 512", "alone")
    np.testing.assert_allclose(weights(alone), weights("run/seed=5"), atol=1e-4)
    for name in ("charts/episodic_return", "eval/episodic_return"):
        assert column(alone, name) == column("run/seed=5", name)

    obs = np.float32([[0.9, 0], [-0.9, 0]])
    assert frugalrl.load("run/seed=5").act(obs, sample=False).tolist() == [1, 0]
    capsys.readouterr()
    ppo_compiled.train(parse("--run-dir run", ppo_compiled))  # it keeps its flags and its seeds
    assert "already finished" in capsys.readouterr().out


def test_seeds_that_stand_at_different_steps_end_as_if_never_stopped():
    flags = "--num-seeds 3 --checkpoint-seconds 0"
    run(flags, "whole")
    with stopped_at(512):
        run(flags)
    for row, lost in enumerate([0, 1, 3], 1):  # as after a kill between the seeds' saves
        for checkpoint in checkpoints(f"run/seed={row}")[:lost]:
            checkpoint.path.rename(f"lost-{row}-{checkpoint.step}")
    assert [checkpoints(f"run/seed={row}")[0].step for row in (1, 2, 3)] == [512, 384, 128]
    run(flags)
    assert digests("run") == digests("whole")
    for name in ("charts/episodic_return", "losses/value_loss"):
        assert column("run/seed=3", name) == column("whole/seed=3", name)


def test_a_seed_that_diverges_does_not_spoil_the_rest(monkeypatch):
    init_state = ppo_compiled.init_state

    def with_a_fault(args, spec, seed=0):
        state = init_state(args, spec, seed)
        huge = jax.tree.map(lambda x: jnp.where(seed == 2, 1e30, x), state.model.params)
        return state.replace(model=state.model.replace(params=huge))

    run("--num-seeds 3", "healthy")
    monkeypatch.setattr(ppo_compiled, "init_state", with_a_fault)
    with pytest.raises(FloatingPointError, match=r"1 of 3 seeds diverged:\nrun/seed=2: losses/"):
        run("--num-seeds 3")
    first, _, third = digests("healthy")
    assert digests("run") == [first, None, third]
    assert [path.parent.name for path in Path("run").glob("*/traceback.txt")] == ["seed=2"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id CartPole-v1", r"not written in JAX.*Use ppo\.py"),
        ("--num-seeds 2 --debug", "--debug is for one seed"),
        ("--num-seeds 5000", "--num-seeds must be from 1 to 4,096"),
        ("--log-info x", "--log-info does not apply"),
    ],
)
def test_what_cannot_be_compiled_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        run(flags)
    assert not Path("run").exists()


def test_the_plan_says_how_many_seeds_fit(monkeypatch, capsys):
    monkeypatch.setattr(system, "free_memory", lambda: (250_500_000, "free RAM"))
    with pytest.raises(UsageError, match="At most about 2 seeds fit, so lower --num-seeds"):
        run("--num-seeds 3")
    assert not Path("run").exists()
    monkeypatch.setattr(system, "free_memory", lambda: (251_000_000, "free RAM"))
    run_main(ppo_compiled, f"{SMALL} --num-seeds 3 --dry-run")
    assert "About 4 seeds fit." in capsys.readouterr().out


def test_continuous_actions_are_learned_in_any_units_from_python():
    units = dict(continuous=True, shift=30_000, stretch=100, prize=1e-4)
    flags = dict(mlp_sizes=[], num_steps=16, num_minibatches=2, learning_rate=0.05, num_seeds=2)
    results = frugalrl.train(
        ppo_compiled, env_id=batched_envs.Sign, env_kwargs=units, total_timesteps=4096, **flags
    )
    assert [result.config["settings"]["seed"] for result in results] == [1, 2]
    assert min(result.metrics["eval/episodic_return"][-1] for result in results) > 4.3e-4


@pytest.mark.slow
def test_the_export_wandb_and_a_sweep_see_each_seed():
    run("--num-seeds 2 --track")
    logs = sorted(Path("run").glob("*/wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 2
    for log in logs:
        logged = [row for row in wandb_rows(log) if "charts/episodic_return" in row]
        wanted = column(log.parents[2], "charts/episodic_return")
        assert [row["charts/episodic_return"] for row in logged] == wanted

    run_main(ppo_compiled, "--evaluate run/seed=2 --export policy.onnx")
    obs = np.float32([[0.9, 0], [-0.9, 0]])
    actions, *_ = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": obs})
    assert actions.tolist() == [1, 0]

    flags = f"{ROOT}/ppo_compiled.py --grid gamma=0.5,0.9 --seeds 3 --out sweep -- {SMALL}"
    out, _ = command(flags, program=[str(ROOT / "sweep.py")])
    assert "gamma=0.5__seed=1 and 2 more: finished" in out
    assert len(set(digests("sweep"))) == 6
    assert Path("sweep/report/report.html").exists()


@pytest.mark.slow
def test_debug_and_the_norms_work_for_one_seed():
    run("--log-norms")
    assert rows("run", "grad_norms/actor_critic/Dense_0")
    with pytest.raises(FloatingPointError) as raised:
        run("--debug --env-kwargs risk=1 --num-steps 2 --num-envs 2", "other")
    assert "batched_envs.py" in "".join(raised.value.__notes__)


def on_devices(count):
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={count}"
    return {"program": PROGRAM, "env": os.environ | ENVIRONMENT | {"XLA_FLAGS": flags}}


def test_four_devices_share_the_seeds():
    out, _ = command(f"{SMALL} --num-seeds 7 --eval-episodes 0 --run-dir spread", **on_devices(4))
    assert "Device: cpu, 4 of them" in out
    assert len(set(digests("spread"))) == 7
    run("--num-seeds 3 --seed 5")
    for seed in (5, 6, 7):
        np.testing.assert_allclose(
            weights(f"spread/seed={seed}"), weights(f"run/seed={seed}"), atol=1e-4
        )


@pytest.mark.slow
def test_sixteen_seeds_that_are_killed_at_random_end_as_if_never_killed():
    flags = f"{SMALL} --num-seeds 16 --checkpoint-seconds 0 --eval-interval 256"
    command(f"{flags} --run-dir whole", program=PROGRAM)
    rng, seen = random.Random(0), set()
    for step in (128, 384, 640, 1024):
        process = start(f"{flags} --run-dir run", PROGRAM)
        folder = Path(f"run/seed={rng.randint(1, 12)}/checkpoints")
        wait_for(lambda: any(folder.glob(f"0*-step-{step}")), process)  # noqa: B023
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        seen.add(len({len(rows(seed, "charts/SPS")) for seed in Path("run").iterdir()}))
    assert max(seen) > 1  # some kill fell between the seeds
    command(f"{flags} --run-dir run", program=PROGRAM)
    assert digests("run") == digests("whole")
    assert len(set(digests("run"))) == 16
    for seed in range(1, 17):
        for name in ("charts/episodic_return", "eval/episodic_return"):
            assert column(f"run/seed={seed}", name) == column(f"whole/seed={seed}", name)
