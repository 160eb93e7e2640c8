"""The lines that say why a run may not be learning."""

import dataclasses
import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from helpers import TINY, parse, train, train_until
from trained import SMALL, a3c, ddpg, dqn, ppo, ppo_continuous, rainbow, sac, sbeed, td3, td7

import frugalrl
from frugalrl.args import flag
from frugalrl.checkpoint import Progress
from frugalrl.diagnosis import Diagnosis

NOISE = np.random.default_rng(0).normal(0, 1, 100)
ALIKE, FLAT, RISING = [-200.0] * 100, NOISE.tolist(), (NOISE + np.arange(100)).tolist()
AT_BOUNDS = {"charts/actions_at_bounds": 0.9}
NO_ENTROPY = {"losses/entropy": -9.0}
HEALTHY = {
    "charts/actions_at_bounds": 0.2,
    "losses/entropy": 0.3,
    "losses/q_values": 90.0,
    "charts/reward_scale": 1.0,
}


def envs_with(space, choices=(), is_limited=False):
    return SimpleNamespace(action_space=space, choices=choices, has_limited_actions=is_limited)


DISCRETE = envs_with(spaces.Discrete(2), choices=(2,))
BOUNDED = envs_with(spaces.Box(-1, 1, (2,)))
LIMITED = envs_with(spaces.Box(-10, 10, (2,)), is_limited=True)


def diverging(name):
    return {f"losses/{name}": -1e9, "charts/reward_scale": 1.0}


def args_of(script, **given):
    return script.Args(env_id="CartPole-v1", total_timesteps=1000, **given)


def warnings_in(capsys):
    return capsys.readouterr().err.splitlines()


@pytest.fixture
def said(capsys):
    """What is printed for these scores and then this row, which is logged twice."""

    def lines(args, envs, scores, row, progress=None):
        progress = progress or Progress(step=500, updates=1)
        diagnosis = Diagnosis(args, progress, envs)
        for score in scores:
            diagnosis.add_score(score)
            progress.recent_returns = [*progress.recent_returns, score][-100:]
        diagnosis.check(row)
        diagnosis.check(row)
        return warnings_in(capsys)

    return lines


# A cause's words, with a script, its environments, its scores, a row, and the flag to try.
CAUSES = {
    "no reward seen yet": [
        (dqn, DISCRETE, ALIKE, {}, "exploration_steps"),
        (rainbow, DISCRETE, ALIKE, {}, "exploration_steps"),
        *[(script, DISCRETE, ALIKE, {}, "ent_coef") for script in (ppo, a3c)],
        (ppo_continuous, BOUNDED, ALIKE, {}, "ent_coef"),
        (sbeed, BOUNDED, ALIKE, {}, "entropy_lambda"),
        *[(script, BOUNDED, ALIKE, {}, "learning_starts") for script in (ddpg, td3, sac, td7)],
    ],
    "entropy is gone": [
        *[(script, DISCRETE, FLAT, {"losses/entropy": 0.001}, "ent_coef") for script in (ppo, a3c)],
        (ppo_continuous, BOUNDED, FLAT, NO_ENTROPY, "ent_coef"),
        (sac, BOUNDED, FLAT, NO_ENTROPY, "target_entropy"),
    ],
    "values are diverging": [
        *[(x, DISCRETE, RISING, diverging("q_values"), "learning_rate") for x in (dqn, rainbow)],
        *[(x, BOUNDED, [], diverging("qf1_values"), "learning_rate") for x in (ddpg, td3, td7)],
        (sac, BOUNDED, FLAT, diverging("qf1_values"), "q_lr"),
        (sbeed, BOUNDED, FLAT, diverging("values"), "value_lr"),
    ],
    "90% of actions are at their bounds": [
        *[(x, BOUNDED, FLAT, AT_BOUNDS, "learning_rate") for x in (ppo_continuous, ddpg, td3, td7)],
        (sac, BOUNDED, FLAT, AT_BOUNDS, "policy_lr"),
    ],
    "90% of actions are at the limit": [
        (ppo_continuous, LIMITED, FLAT, AT_BOUNDS, "action_limit"),
        (sac, LIMITED, RISING, AT_BOUNDS, "action_limit"),
    ],
}


@pytest.mark.parametrize("words", CAUSES)
def test_a_cause_is_said_once_with_a_flag_of_the_script_and_not_after_a_resume(words, said):
    for script, envs, scores, row, name in CAUSES[words]:
        args, progress = args_of(script), Progress(step=500, updates=1)
        (line,) = said(args, envs, scores, row, progress)
        assert line.startswith("warning: at step 500, ")
        assert words in line
        assert line.endswith(f" {flag(name)} than {vars(args)[name]}.")
        saved = json.dumps(dataclasses.asdict(progress))
        assert said(args, envs, scores, row, Progress(**json.loads(saved))) == []


def test_the_flag_to_try_is_one_that_counts_with_the_others(said):
    (line,) = said(args_of(dqn, preset="cleanrl"), DISCRETE, ALIKE, {})
    assert line.endswith("a larger --exploration-fraction than 0.1.")
    (line,) = said(args_of(sac, autotune=False), BOUNDED, FLAT, NO_ENTROPY)
    assert "a larger --alpha than" in line
    (line,) = said(args_of(sac, learning_rate=0.1), BOUNDED, FLAT, AT_BOUNDS)
    assert line.endswith("a smaller --learning-rate than 0.1.")


@pytest.mark.parametrize("script", SMALL, ids=lambda script: script.__name__)
def test_a_healthy_run_is_told_nothing(script, said):
    learned_at_once = (NOISE[:50] + np.where(np.arange(50) < 5, -30, 90)).tolist()
    solved = HEALTHY | AT_BOUNDS | NO_ENTROPY
    for envs in (DISCRETE, BOUNDED):
        assert said(args_of(script), envs, FLAT, HEALTHY) == []
        assert said(args_of(script), envs, RISING, solved) == []
        assert said(args_of(script), envs, learned_at_once, solved) == []


def test_values_are_judged_in_the_units_of_the_rewards(said):
    row = {"losses/q_values": 9e7, "charts/reward_scale": 1e6}
    assert said(args_of(dqn), DISCRETE, FLAT, row) == []
    assert said(args_of(dqn), DISCRETE, FLAT, {"losses/q_values": 1, "charts/reward_scale": 1e-6})

    raw, row = args_of(dqn, normalize_rewards=False), row | {"charts/reward_scale": 1.0}
    assert said(raw, DISCRETE, [], row) == said(raw, DISCRETE, [1e8], row) == []
    assert said(raw, DISCRETE, [100.0], row)
    assert said(args_of(dqn), DISCRETE, [1e8], {"losses/q_values": 9e7}) == []


def test_it_waits_for_half_of_the_run_an_update_and_enough_episodes(said):
    args, row = args_of(sac), AT_BOUNDS | NO_ENTROPY
    assert said(args, BOUNDED, ALIKE, row, Progress(step=499, updates=1)) == []
    assert said(args, BOUNDED, ALIKE, row, Progress(step=500)) == []
    assert said(args, BOUNDED, ALIKE[:39], row) == []
    assert len(said(args, BOUNDED, ALIKE[:40], row)) == 3


def test_scores_say_nothing_if_the_untrained_ones_are_not_known(said):
    row = AT_BOUNDS | NO_ENTROPY
    assert said(args_of(sac, init_from="solved"), BOUNDED, ALIKE, row) == []
    of_last_release = Progress(step=500, updates=1, recent_returns=[-200.0])
    assert said(args_of(sac), BOUNDED, ALIKE, row, of_last_release) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, 1e308])
def test_no_number_breaks_it(odd, said):
    for scores in ([odd] * 100, [odd, -odd] * 50, [*FLAT, odd], [odd, *FLAT]):
        lines = said(args_of(sac), BOUNDED, scores, AT_BOUNDS)
        assert math.isfinite(odd) or lines == []
        for args in (args_of(sac), args_of(sac, normalize_rewards=False, gamma=1.0)):
            said(args, LIMITED, scores, dict.fromkeys(HEALTHY, odd))


@pytest.mark.parametrize("gamma", [None, (0.9, 0.99), "annealed"])
def test_a_script_with_no_environments_no_plain_gamma_and_none_of_the_flags(gamma, said):
    row = diverging("values") | NO_ENTROPY
    fields = [("gamma", object, gamma)] * (gamma is not None)
    kind = dataclasses.make_dataclass("Args", fields, bases=(frugalrl.AlgorithmArgs,), frozen=True)
    (line,) = said(kind(env_id="Own", total_timesteps=1000), None, ALIKE, row)
    assert line.endswith("as all have scored -200.")


@pytest.mark.parametrize(
    ("space", "is_said"),
    [
        (spaces.Box(-1, 1, ()), True),
        (spaces.Box(-1, 1, (2, 2)), True),
        (spaces.Box(-1, 1, (2, 3)), False),
        (spaces.Box(0, 5, (2,), int), False),
        (spaces.MultiBinary(3), False),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(-1, 1, (1,))), False),
        (spaces.Text(3), False),
    ],
)
def test_actions_that_a_script_takes_as_they_come(space, is_said, said):
    assert len(said(args_of(sac), envs_with(space), FLAT, NO_ENTROPY)) == is_said


def test_a_run_says_it_before_its_stop_and_not_again(capsys):
    flags = f"--env-id tiny_envs:Const-v0 {TINY} --total-timesteps 960 --log-interval 80"
    train_until(640, flags)
    (line,) = warnings_in(capsys)
    assert line.startswith("warning: at step 480, no reward seen yet")
    assert "all have scored 10." in line
    (advised,) = re.findall(r"--[\w-]+", line)
    parse(f"{flags} {advised} 1e6")
    train(flags)
    assert warnings_in(capsys) == []
