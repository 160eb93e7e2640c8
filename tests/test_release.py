"""What users copied from the first release, and stored with it. Never remake these fixtures."""

import csv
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
    edited_copy,
    run_script,
    stopped_at,
    summary,
)

import report
from frugalrl.run.lifecycle import Lifecycle
from frugalrl.storage import trees

RELEASE = ROOT / "tests/fixtures/release_1"
COMMANDS = json.loads((RELEASE / "commands.json").read_text())  # each run was stopped at 360 of 480
ONE_WORKER = {"a3c_pseudocount": "--num-workers 1"}  # threads race


def frozen(name):
    return RELEASE / "scripts" / f"{name}.py"


def today(name):
    return ROOT / f"{name}.py"


def stored(name, to=None):
    (run,) = (RELEASE / "runs").glob(f"{name}__*")
    return Path(shutil.copytree(run, to or Path("runs") / run.name))


def assert_same_state(name):
    if name != "sbeed":
        assert summary("today")["state_digest"] == summary("frozen")["state_digest"]
        return
    # Its running moments are now compiled apart, and the tests' XLA flags then round differently.
    ours, theirs = (np.load(checkpoints(run)[0].path / "state.npz") for run in ("today", "frozen"))
    assert ours.files == theirs.files
    for array in ours:
        np.testing.assert_allclose(ours[array], theirs[array], rtol=1e-4, atol=1e-5)


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_frozen_script_trains_stops_and_resumes(name):
    with stopped_at(300):
        run_script(frozen(name), COMMANDS[name])
    (run,) = Path("runs").iterdir()
    stopped = summary(run)
    run_script(frozen(name), COMMANDS[name])
    assert (stopped["finished"], summary(run)["finished"]) == (False, True)
    assert summary(run)["updates"] > stopped["updates"] > 0
    assert column(run, "charts/restarts") == [1]
    assert len(column(run, "eval/episodic_return")) == 2


@pytest.mark.parametrize("name", COMMANDS)
def test_a_frozen_script_finds_its_stored_run_by_the_same_command(name):
    run = stored(name)
    run_script(frozen(name), COMMANDS[name])
    assert list(Path("runs").iterdir()) == [run]
    assert summary(run)["finished"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stored_run_plays_alike_in_todays_script_and_its_own(name, capsys):
    run = stored(name)
    run_script(run / f"{name}.py", f"--evaluate {run} --eval-episodes 20 --trust-code")
    own = last_json(capsys)
    run_script(today(name), f"--evaluate {run} --eval-episodes 20 --trust-code")
    assert last_json(capsys) == own
    assert len(set(own["returns"])) > 1


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stored_run_opens_whole_in_todays_script_and_goes_on(name, monkeypatch):
    run, keep_going, digests = stored(name), Lifecycle.keep_going, []
    before, history = summary(run), (run / "metrics.jsonl").read_bytes()

    def watched(life):
        digests.append(trees.digest(life.state))
        return keep_going(life)

    monkeypatch.setattr(Lifecycle, "keep_going", watched)
    run_script(today(name), f"--run-dir {run} --trust-code")  # it keeps all its flags
    assert digests[0] == before["state_digest"] != digests[-1]
    assert summary(run)["finished"]
    assert summary(run)["global_step"] >= 480
    assert (run / "metrics.jsonl").read_bytes().startswith(history)
    assert len(column(run, "eval/episodic_return")) == 2


@pytest.mark.parametrize("name", ["ppo_continuous", "ddpg", "td3", "sac", "sbeed"])
def test_a_stored_run_ends_alike_in_todays_script_and_the_frozen_one(name):
    """So the replay, the half-filled rollout, the noise and the generators have all come over."""
    run_script(frozen(name), f"{COMMANDS[name]} --run-dir {stored(name, 'frozen')}")
    run_script(today(name), f"{COMMANDS[name]} --run-dir {stored(name, 'today')}")
    assert_same_state(name)


def test_a3c_takes_its_stored_workers_and_density_models_over():
    with stopped_at(300):
        run_script(frozen("a3c_pseudocount"), f"{COMMANDS['a3c_pseudocount']} --num-workers 1")
    (run,) = Path("runs").iterdir()
    for script, folder in [(frozen, "frozen"), (today, "today")]:
        shutil.copytree(run, folder)
        run_script(script("a3c_pseudocount"), f"--run-dir {folder}")
    assert summary("today")["state_digest"] == summary("frozen")["state_digest"]
    assert column("today", "charts/bonus")[-1] == pytest.approx(
        column("frozen", "charts/bonus")[-1], rel=0.2
    )


def test_all_stored_runs_appear_in_a_report(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    for name in COMMANDS:
        stored(name)
    assert report.report(["runs", "--eval-episodes", "4", "--trust-code"]) == 0
    with Path("report/results.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert len(table) == len(COMMANDS)
    assert all(np.isfinite(float(row["score"])) for row in table)
    assert all(name in Path("report/report.html").read_text("utf-8") for name in COMMANDS)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "dqn_atari"])
def test_todays_script_learns_the_weights_of_the_frozen_one(name):
    flags = f"{COMMANDS[name]} {ONE_WORKER.get(name, '')}"
    run_script(frozen(name), f"{flags} --run-dir frozen")
    run_script(today(name), f"{flags} --run-dir today")
    assert_same_state(name)
    assert column("today", "charts/episodic_return") == column("frozen", "charts/episodic_return")


def test_todays_dqn_differs_from_the_frozen_one_only_in_when_it_first_samples():
    """The frozen one measures the pixels and draws its first batch a round earlier."""
    fit = "state = state.replace(model=fit_pixel_statistics(args, state.model, replay))"
    collect = "            replay.add_steps(actors.collect(state.model))\n"
    earlier = (
        "            if run.step == args.learning_starts:\n"
        f"                {fit}\n"
        "                replay.draw_ahead(1, beta)\n"
    )
    copy = edited_copy(
        today("dqn_atari"),
        (fit, "pass"),
        (collect, earlier + collect),
        ("batches(updates_due, beta=beta)", "batches(updates_due, beta=next_beta)"),
        (
            "            updates_due =",
            "            next_beta = linear_schedule(args.priority_beta, 1, 480, run.step)\n"
            "            updates_due =",
        ),
    )
    flags = f"{COMMANDS['dqn_atari']} --target-network-frequency 50"
    run_script(frozen("dqn_atari"), f"{flags} --run-dir frozen")
    run_script(copy, f"{flags} --run-dir today")
    assert summary("today")["state_digest"] == summary("frozen")["state_digest"]


def test_replay_py_alone_runs_the_example_of_the_released_page():
    shutil.copy(ROOT / "replay.py", ".")
    without_library = "import sys; sys.modules['frugalrl'] = sys.modules['jax'] = None\n"
    check = "\nimport replay as module; print(module.__file__, batch.obs.shape)"
    program = without_library + (RELEASE / "replay_example.py").read_text() + check
    shown = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert shown == f"{Path('replay.py').resolve()} (32, 4, 84, 84)\n"
