"""Once warm, a training loop compiles nothing, and sends the device only its new data."""

import jax
import pytest
from helpers import CATCH, spy_on_update, train

import a3c_pseudocount
import ddpg
import dqn_atari
import ppo
import ppo_continuous
import rainbow_atari
import sac
import sbeed
import td3
import td7
from frugalrl import TrainingRun

WARM, COUNTED, TOTAL = 640, 960, 1280  # evaluations come at 500, at 1,000 and at the end
ENVS = 8
AIM = "--env-id tiny_envs:Aim-v0 --hidden-sizes 8"
OFF_POLICY = f"{AIM} --learning-starts 64 --batch-size 8 --prioritized-replay"
BATCH = ["obs", "actions", "rewards", "discounts", "next_obs", "weights"]
ROLLOUT = ["obs", "actions", "rewards", "next_obs", "terminated", "starts", "progress"]
SEQUENCES = ["obs", "actions", "rewards", "mask", "terminated", "progress", "obs for the moments"]
ACTING = ["obs", "carry", "starts", "noise"]
DQN = f"{CATCH} --prioritized-replay --target-network-frequency 100"

# The flags; what each step of the environments sends; what each call of the update sends.
CASES = {
    "dqn": (dqn_atari, DQN, ["obs", "epsilon", "step"], BATCH),
    "dqn-calls": (dqn_atari, f"{DQN} --updates-per-call 2", ["obs", "epsilon", "step"], BATCH),
    "ddpg": (ddpg, OFF_POLICY, ["obs"], BATCH),
    "td3": (td3, OFF_POLICY, ["obs"], BATCH),
    "td7": (
        td7,
        "--env-id tiny_envs:Aim-v0 --width 8 --learning-starts 64 --batch-size 8",
        ["obs"],
        BATCH[:-1],
    ),
    "rainbow": (
        rainbow_atari,
        "--env-id tiny_envs:Bandit-v0 --mlp-sizes 8 --hidden-size 8 --batch-size 8 "
        "--learning-starts 64 --train-frequency 8 --target-network-frequency 100",
        ["obs", "epsilon", "step"],
        BATCH,
    ),
    "sac": (sac, OFF_POLICY, ["obs", "noise"], BATCH),
    "ppo": (ppo_continuous, f"{AIM} --batch-size 64", ["obs", "noise"], ROLLOUT),
    "ppo-discrete": (  # it acts once more at the end of a rollout, for the last value
        ppo,
        "--env-id tiny_envs:Bandit-v0 --mlp-sizes 8 --num-steps 8 --recurrent --memory-size 4",
        ACTING,
        [*ACTING, *ppo.Transition._fields, "progress"],
    ),
    "sbeed": (
        sbeed,
        f"{AIM} --learning-starts 64 --updates-per-step 1",
        ["obs", "noise"],
        SEQUENCES,
    ),
    "a3c": (
        a3c_pseudocount,
        "--env-id tiny_envs:Catch-v0 --hidden-sizes 8 --num-workers 1 --history-length 0",
        ["obs"],
        ["last obs", "obs", "actions", "returns", "weights", "obs for the statistics"],
    ),
}


@pytest.fixture
def compilations():
    events = []

    def listen(event, seconds, **details):
        if event.startswith("/jax/core/compile/"):  # tracing too, which no cache saves
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def guard(level):
    """As `jax.transfer_guard`, but for all threads. On a CPU it sees only this direction."""
    jax.config.update("jax_transfer_guard_host_to_device", level)


@pytest.mark.parametrize("case", CASES)
def test_a_warm_loop(case, compilations, capfd, monkeypatch, request):
    script, flags, each_step, each_call = CASES[case]
    end_iteration, seen = TrainingRun._end_iteration, {"step": 0, "calls": 0}
    request.addfinalizer(lambda: guard("allow"))

    def count_call(batch, result):
        seen["calls"] += WARM <= seen["step"] < COUNTED

    def watched_end_iteration(training, *given, **options):
        end_iteration(training, *given, **options)
        seen["step"] = training.step
        if seen["step"] == WARM:
            seen["compiled"] = len(compilations)
            guard("log_explicit")
        if seen["step"] == COUNTED:
            guard("allow")

    spy_on_update(monkeypatch, count_call, script)
    monkeypatch.setattr(TrainingRun, "_end_iteration", watched_end_iteration)
    shared = f"--num-envs {ENVS} --total-timesteps {TOTAL} --eval-interval 500 --log-interval 100"
    train(f"{flags} {shared} --eval-episodes 2", script=script)

    assert seen["compiled"] > 0
    assert compilations[seen["compiled"] :] == []
    assert seen["calls"] > 0
    intended = (COUNTED - WARM) // ENVS * len(each_step) + seen["calls"] * len(each_call)
    intended += 3 * (script is dqn_atari)  # tau, at each move of the target
    assert capfd.readouterr().err.count("host-to-device transfer") == intended
