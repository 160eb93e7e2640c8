"""Defaults may change and flags may come, and a run goes on as it was started."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, edited_copy, parse, run_script, stopped_at, summary

import sweep
from frugalrl.command_line import remark_on_earlier_runs

pytestmark = pytest.mark.usefixtures("without_figures")

RELEASE = ROOT / "tests/fixtures/release_1"
COMMANDS = json.loads((RELEASE / "commands.json").read_text())
FLAGS = f"{COMMANDS['ddpg']} --preset cleanrl --keep-checkpoints 9"
UPGRADE = [
    ("gamma: Fraction = 0.99", "gamma: Fraction = 0.5"),
    ("learning_rate=3e-4", "learning_rate=0.1"),
    (
        "    n_step: Annotated",
        "    scale: Annotated[float, frugalrl.Formerly(1.0)] = 9.0\n    n_step: Annotated",
    ),
    ("return batch.rewards +", "return args.scale * batch.rewards +"),
]


def settings(run):
    return json.loads(Path(run, "config.json").read_text())["settings"]


def test_a_continued_run_keeps_its_values_and_a_new_flag_takes_its_former_one(capsys):
    script = edited_copy(ROOT / "ddpg.py")
    run_script(script, f"{FLAGS} --run-dir straight")
    with stopped_at(300):
        run_script(script, f"{FLAGS} --max-seconds 500 --run-dir run")
    edited_copy(ROOT / "ddpg.py", *UPGRADE)

    with pytest.raises(SystemExit, match="2"):
        run_script(script, "--run-dir run --gamma 0.5")
    assert "--gamma is 0.99 there, not 0.5" in capsys.readouterr().err
    run_script(script, "--preset cleanrl --run_dir=run --log-interval 7")
    assert "--gamma 0.99" in capsys.readouterr().out
    assert summary("run")["state_digest"] == summary("straight")["state_digest"]
    kept = {"scale": 1, "keep_checkpoints": 9, "log_interval": 7, "max_seconds": None}
    assert settings("run").items() >= kept.items()

    run_script(script, f"{FLAGS} --run-dir new")
    assert settings("new").items() >= {"gamma": 0.5, "learning_rate": 0.1, "scale": 9}.items()


def test_an_evaluation_gives_a_new_flag_its_former_value(capsys):
    run_script(edited_copy(ROOT / "ddpg.py"), f"{FLAGS} --run-dir run")
    scaled = ("to_bounds(actions.clip(", "to_bounds(args.scale * actions.clip(")
    results = []
    for edits, flags in [([], ""), ([*UPGRADE, scaled], ""), ([*UPGRADE, scaled], "--scale 0")]:
        script = edited_copy(ROOT / "ddpg.py", *edits, name="other.py")
        run_script(script, f"--evaluate run {flags}")
        results.append(capsys.readouterr().out.splitlines()[-1])
    assert results[0] == results[1] != results[2]


def test_another_preset_is_refused_like_any_other_flag(capsys):
    with stopped_at(8):
        run_script(ROOT / "ddpg.py", f"{COMMANDS['ddpg']} --run-dir run")
    with pytest.raises(SystemExit, match="2"):
        run_script(ROOT / "ddpg.py", "--run-dir run --preset cleanrl")
    assert "--tau is 0.01 there, not 0.005" in capsys.readouterr().err


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_of_the_first_release_is_told_where_its_run_is(name):
    def remark(flags):
        script = importlib.import_module(name)
        return remark_on_earlier_runs(parse(flags, script), script.PRESETS, flags.split()) or ""

    shutil.copytree(RELEASE / "runs", "runs")
    (run,) = Path("runs").glob(f"{name}__*")
    said = remark(COMMANDS[name])
    assert "To continue the old one, which has --structured-obs False" in said
    assert said.endswith(f", add --run-dir {run}")
    assert "--run-dir runs" not in remark(f"{COMMANDS[name]} --seed 2")


def test_it_is_told_so_when_the_defaults_have_changed_too(capsys):
    shutil.copytree(RELEASE / "runs", "runs")
    (run,) = Path("runs").glob("ddpg__*")
    script = edited_copy(ROOT / "ddpg.py", *UPGRADE, name="ddpg.py")
    run_script(script, f"{COMMANDS['ddpg']} --dry-run")
    said = capsys.readouterr().out.splitlines()[0]
    assert " --gamma 0.99 --scale 1.0 --max-hold 1 " in said
    assert said.endswith(f", add --run-dir {run}")


def test_once_it_has_been_continued_the_plain_command_finds_it():
    shutil.copytree(RELEASE / "runs", "runs")
    (run,) = Path("runs").glob("sac__*")
    with stopped_at(400):
        run_script(ROOT / "sac.py", f"--run-dir {run} --trust-code")
    run_script(ROOT / "sac.py", f"{COMMANDS['sac']} --n-step 1")  # the default of its release
    assert list(Path("runs").glob("sac__*")) == [run]
    assert summary(run)["finished"]


def test_a_sweep_goes_on_after_its_scripts_defaults_have_changed(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    script = edited_copy(ROOT / "ddpg.py")
    with stopped_at(300):
        run_script(script, f"{FLAGS} --run-dir out/seed=1")
    edited_copy(ROOT / "ddpg.py", *UPGRADE)
    options = ["--out=out", "--eval-episodes=0", "--keep-old-runs"]
    assert sweep.main([str(script), *options, "--", *FLAGS.split()]) == 0
    assert summary("out/seed=1")["finished"]
    assert settings("out/seed=1")["gamma"] == 0.99
