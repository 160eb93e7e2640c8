"""What users stored with the first release. Never remake these fixtures."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ENVIRONMENT,
    ROOT,
    checkpoints,
    column,
    run_script,
    summary,
)
from made_up_runs import run_report

import frugalrl
from frugalrl import TrainingRun, UsageError, config, serialize

RELEASE = ROOT / "tests/fixtures/release_1"
COMMANDS = json.loads((RELEASE / "commands.json").read_text())  # each run was stopped at 360 of 480
RAW = dict(normalize_obs=False, normalize_rewards=False)
AS_RELEASED = {
    "a3c_pseudocount": RAW,
    "ppo_continuous": dict(exploration_steps=0, reward_clip=10, obs_epsilon=1e-8),
    "sbeed": dict(normalize_rewards=False, obs_epsilon=1e-6),
    "dqn_atari": RAW | dict(max_hold=1, anneal_steps=0),
    **dict.fromkeys(["ddpg", "td3", "sac"], RAW | dict(max_hold=1)),
}


def today(name):
    return ROOT / f"{name}.py"


def stored(name, to=None):
    (run,) = (RELEASE / "runs").glob(f"{name}__*")
    return Path(shutil.copytree(run, to or Path("runs") / run.name))


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stored_run_opens_whole_in_todays_script_and_goes_on(name, monkeypatch):
    run, at_an_iteration, digests = stored(name), TrainingRun._evaluate_if_due, []
    before, history = summary(run), (run / "metrics.jsonl").read_bytes()

    def watched(training):
        digests.append(serialize.digest(training._state))
        return at_an_iteration(training)

    monkeypatch.setattr(TrainingRun, "_evaluate_if_due", watched)
    run_script(today(name), f"--run-dir {run} --trust-code")  # it keeps all its flags
    assert digests[0] == before["state_digest"] != digests[-1]
    assert summary(run)["finished"]
    assert summary(run)["global_step"] >= 480
    assert (run / "metrics.jsonl").read_bytes().startswith(history)
    assert len(column(run, "eval/episodic_return")) == 2
    assert config.read(run, "")["settings"].items() >= AS_RELEASED[name].items()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stored_run_is_evaluated(name, capsys):
    run_script(today(name), f"--evaluate {stored(name)} --eval-episodes 20 --trust-code")
    assert len(set(last_json(capsys)["returns"])) > 1


@pytest.mark.parametrize("name", ["ppo_continuous", "a3c_pseudocount"])
def test_the_half_filled_rollout_and_the_density_models_come_over(name, monkeypatch):
    run, opened = stored(name), []
    files = set(checkpoints(run)[0].path.glob("*.npz"))
    files -= {path for path in files if path.stem in ("state", "replay", "best_model")}
    theirs = [array for path in files for array in np.load(path).values()]

    def open_only(training, state):
        for store in training._saver._stores.keys() & {"actor", "rollout", "workers"}:
            training._saver._stores[store].save(Path("opened.npz"))
            opened.extend(np.load("opened.npz").values())
        return False

    monkeypatch.setattr(TrainingRun, "keep_going", open_only)
    run_script(today(name), f"--run-dir {run} --trust-code")
    learned = [array for array in theirs if array.ndim and array.dtype.kind in "if" and array.any()]
    assert learned
    assert all(any(np.array_equal(array, ours) for ours in opened) for array in learned)


def test_an_edited_scripts_run_says_how_to_go_on():
    script = (run := stored("sac")) / "sac.py"
    script.write_text(script.read_text() + "EDITED = True\n")
    with pytest.raises(UsageError, match="Port it"):
        frugalrl.load(run, trust_code=True)
    assert frugalrl.load(run, script=today("sac"), trust_code=True).model


@pytest.mark.usefixtures("without_figures")
def test_all_stored_runs_appear_in_a_report():
    for name in COMMANDS:
        stored(name)
    table = run_report("runs --eval-episodes 0")
    assert len(table) == len(COMMANDS)
    assert all(np.isfinite(float(row["score"])) for row in table)
    assert all(name in Path("report/report.html").read_text("utf-8") for name in COMMANDS)


@pytest.mark.usefixtures("without_figures")
def test_a_report_evaluates_a_stored_run_with_todays_script(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    (row,) = run_report(f"{stored('sac')} --eval-episodes 4 --trust-code")
    assert row["score_is"].endswith("4 episodes")
    assert np.isfinite(float(row["score"]))


def test_replay_py_alone_runs_the_example_of_the_released_page():
    shutil.copy(ROOT / "replay.py", ".")
    without_library = "import sys; sys.modules['frugalrl'] = sys.modules['jax'] = None\n"
    check = "\nimport replay as module; print(module.__file__, batch.obs.shape)"
    program = without_library + (RELEASE / "replay_example.py").read_text() + check
    shown = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert shown == f"{Path('replay.py').resolve()} (32, 4, 84, 84)\n"
