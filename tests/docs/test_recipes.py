"""Each recipe of docs/make-it-yours.md, with its own edits and commands, and a stop on the way."""

import importlib
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from diffs import patched
from helpers import ROOT, checkpoints, column, contents, rows, stopped_at, summary
from pages import blocks, commands, section
from trained import imported, run_main

from frugalrl import ArraySpec
from replay import Replay

PAGE = section("docs/make-it-yours.md", "Recipes")
RECIPES = dict(recipe.split("\n", 1) for recipe in PAGE.split("\n### ")[1:])
DQN = "--batch-size 32 --gamma 0.99"  # what the page leaves to the defaults


def commands_of(title):
    """Make the copy, and return each command as an imported script and its flags."""
    original, copy = re.search(r"Copy `(\w+\.py)` to `(\w+\.py)`", RECIPES[title]).groups()
    source = (ROOT / original).read_text()
    for diff in blocks(RECIPES[title], "diff"):
        source = patched(source, diff)
    Path(copy).write_text(source)
    return [
        (imported(name) if name == copy else importlib.import_module(name.stem), flags)
        for name, flags in commands(RECIPES[title])
    ]


def with_a_stop(step, script, flags, eval_episodes=0):
    with stopped_at(step):
        run_main(script, f"{flags} --eval-episodes {eval_episodes}")
    run_main(script, f"{flags} --eval-episodes {eval_episodes}")
    run = Path(flags.split()[-1])
    assert column(run, "charts/restarts") == [1]
    assert summary(run)["finished"]
    return run


def saved_state(checkpoint):
    return dict(np.load(checkpoint.path / "state.npz"))


def test_every_recipe_has_a_test():
    assert len(RECIPES) == len([name for name in globals() if name.startswith("test_recipe_")])


@pytest.mark.parametrize("title", RECIPES)
def test_the_edits_fit_todays_script(title):
    """This is quick, so it also guards the recipes whose runs are left out as slow."""
    assert commands_of(title)


def test_recipe_stop_at_a_score(capsys):
    [command] = commands_of("Stop at a score")
    run = with_a_stop(7000, *command)
    returns = column(run, "charts/episodic_return")
    assert np.mean(returns[-20:]) >= -900 > np.mean(returns[-36:-16])
    assert checkpoints(run)[0].step == summary(run)["global_step"] < 200_000
    run_main(*command)
    assert "already finished" in capsys.readouterr().out


def test_recipe_reward_bonus():
    [(script, flags)] = commands_of("A reward bonus with its own network")
    flags = f"{DQN} --train-frequency 8 {flags}"
    run = with_a_stop(3000, script, flags)
    bonuses = column(run, "charts/bonus")
    assert 0 < bonuses[-1] < bonuses[0] / 5
    last, stopped = map(saved_state, checkpoints(run))
    for name in [name for name in last if name.startswith(("random_params", "predictor_params"))]:
        assert np.array_equal(last[name], stopped[name]) == name.startswith("random")
    assert last["predictor_opt_state/0/count"] == summary(run)["updates"] == 625

    run_main(
        script, f"{flags} --total-timesteps 2000 --bonus-scale 1e4 --eval-episodes 0 --run-dir rich"
    )
    assert column("rich", "charts/reward_scale")[0] > 10 * column(run, "charts/reward_scale")[0]


def test_recipe_one_more_column():
    run = with_a_stop(504, *commands_of("One more column in the replay")[0])
    means = column(run, "charts/behaviour_log_prob")
    assert min(means) > -np.log(2) + 0.1  # any policy has less entropy than a uniform one
    columns = {"log_probs": ArraySpec()}
    replay = Replay(10**6, (3,), action_shape=(1,), action_dtype=np.float32, columns=columns)
    replay.load(run)
    batch = replay.sample(1000)  # the uniform actions were stored before the stop
    assert np.array_equal(batch.log_probs == np.float32(-np.log(2)), batch.indices < 500)
    assert abs(batch.log_probs.mean() - means[-1]) < 0.05


@pytest.mark.slow
def test_recipe_noisy_layers():
    [(script, flags)] = commands_of("Noisy layers in DQN")
    run = with_a_stop(2000, script, f"{DQN} {flags}", eval_episodes=10)
    assert set(column(run, "charts/epsilon")) == {0}
    assert summary(run)["best_eval_return"] >= 0.6  # random actions score -0.6
    sigmas = saved_state(checkpoints(run)[0])["model/params/params/NoisyDense_0/Dense_1/kernel"]
    assert sigmas.std() > 1e-3  # they all began alike


@pytest.mark.slow
def test_recipe_training_from_a_stored_replay():
    collecting, (script, flags) = commands_of("Training from a stored replay")
    shared = f"{DQN} --buffer-size 5000"
    flags = f"{shared} --end-e 0.005 {flags}"
    run_main(collecting[0], f"{shared} {collecting[1]} --eval-episodes 0")
    before = contents("runs/random")
    with stopped_at(1000):
        run_main(script, f"{flags} --run-dir straight")
    with stopped_at(500):
        run_main(script, flags)
    assert contents("runs/random") == before
    shutil.rmtree("runs/random")
    with stopped_at(1000):
        run_main(script, flags)
    run = "runs/offline"
    assert summary(run)["state_digest"] == summary("straight")["state_digest"]

    run_main(script, f"{flags} --eval-episodes 4")
    assert not rows(run, "charts/episodic_return")
    assert set(column(run, "replay/size")) == {5000}
    assert summary(run)["best_eval_return"] > 100  # the data's actions score 22
