"""A run is known by what all of the user's code does, so old results never pass for new ones."""

import csv
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import tiny_script
from helpers import ENVIRONMENT, ROOT, contents, run_script

import sweep
from frugalrl import UsageError, user_code
from frugalrl.fingerprint import fingerprint

pytestmark = pytest.mark.usefixtures("without_figures")

GAME = """
from gymnasium.wrappers import TimeLimit
from lib.rules import PAY
from tiny_envs import Const
def make(): return TimeLimit(Const(PAY), 10)
"""
FLAGS = "--env-id game:make"


@pytest.fixture(autouse=True)
def own_code(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    monkeypatch.syspath_prepend(Path.cwd())
    Path("lib").mkdir()
    for name, text in {
        "mine.py": Path(tiny_script.__file__).read_text().replace("import os", "import os, loss"),
        "game.py": GAME,
        "loss.py": "def later():\n    from lib import extra\n",
        "lib/__init__.py": "",
        "lib/rules.py": "PAY = 1.0\n",
        "lib/extra.py": "from . import rules\n",
        "lib/unused.py": "",
    }.items():
        Path(name).write_text(text)
    yield
    for name in ("game", "loss", "lib", "lib.rules"):
        sys.modules.pop(name, None)


def append(name, text):
    Path(name).write_text(Path(name).read_text() + text)


def of_source(text):
    Path("a.py").write_bytes(text.encode())
    return fingerprint(Path("a.py"))


def test_only_what_code_does_counts():
    plain = of_source("def f(x):\n    return g(x, 'a', 1000)\n")
    dressed = (
        '\ufeff"""Doc."""\r\ndef f(x):  # é\r\n\t"doc"\r\n\treturn (g(\r\n x, "a", 1_000,\r\n))'
    )
    assert of_source(dressed) == plain
    others = ["g(x, 'a', 1000.0)", "g(x, 'b', 1000)", "g('a', x, 1000)", "g((x, 'a'), 1000)", "g("]
    assert len({plain, *(of_source(f"def f(x):\n    return {x}\n") for x in others)}) == 6


def test_the_shipped_replay_is_part_of_the_library_until_it_is_edited():
    assert fingerprint(ROOT / "replay.py") == user_code.SHIPPED_REPLAY
    shutil.copy(ROOT / "replay.py", ".")
    Path("a.py").write_text("import replay, numpy, json")
    assert user_code.users_modules(Path("a.py").resolve(), []) == {}
    append("replay.py", "EDITED = True\n")
    assert list(user_code.users_modules(Path("a.py").resolve(), [])) == ["replay.py"]


@pytest.mark.parametrize("name", ["loss.py", "game.py", "lib/rules.py", "lib/extra.py"])
def test_an_edited_module_makes_a_new_run_and_each_run_keeps_its_own(name, capsys):
    run_script("mine.py", FLAGS)
    (old,) = Path("runs").iterdir()
    before = Path(name).read_text()
    for unimportant in (name, "mine.py"):
        append(unimportant, "\n# a comment\n")
    append("lib/unused.py", "x = 1\n")
    run_script("mine.py", FLAGS)
    assert "already finished" in capsys.readouterr().out

    append(name, "x = 1\n")
    run_script("mine.py", FLAGS)
    assert f"{name} has changed, so this is a new run" in capsys.readouterr().out
    (new,) = set(Path("runs").iterdir()) - {old}
    assert (old / "imported_code" / name).read_text() == before
    assert (new / "imported_code" / name).read_text() == Path(name).read_text()
    run_script("mine.py", f"--run-dir {old}")
    assert f"warning: {name} has changed since" in capsys.readouterr().err
    run_script("mine.py", f"--evaluate {old}")
    assert f"{name} has changed since this model was trained" in capsys.readouterr().out


def test_more_steps_without_a_folder_name_the_run_that_could_be_extended(capsys):
    run_script("mine.py", FLAGS)
    (old,) = Path("runs").iterdir()
    run_script("mine.py", f"{FLAGS} --total-timesteps 60")
    assert f"the same one of 30 steps instead, add --run-dir {old}\n" in capsys.readouterr().out


def run_sweep(line):
    assert sweep.main(shlex.split(f"{line} --eval-episodes 0 --out out -- {FLAGS}")) == 0
    return list(csv.DictReader(Path("out/report/results.csv").read_text().splitlines()))


def as_a_sweep_would(seed):
    run_script("mine.py", f"{FLAGS} --seed {seed} --run-dir out/seed={seed}")


def test_a_repeated_sweep_minds_a_changed_loss_but_not_a_comment(capsys):
    as_a_sweep_would(seed=1)
    append("mine.py", "# a comment\n")
    as_a_sweep_would(seed=2)

    append("loss.py", "x = 1\n")
    before = contents("out")
    with pytest.raises(UsageError, match=r"^loss\.py has changed.*another --out.*--keep-old-runs"):
        run_sweep("mine.py --seeds 2")
    assert contents("out") == before
    rows = run_sweep("mine.py --seeds 3 --keep-old-runs")
    assert sorted(row["seeds"] for row in rows) == ["1", "2"]
    assert "loss.py has changed since 2 of the runs" in capsys.readouterr().err


def test_a_script_joins_a_sweep_and_the_runs_that_are_there_stay(capsys):
    as_a_sweep_would(seed=1)
    shutil.copy("mine.py", "other.py")
    rows = run_sweep("mine.py other.py")
    assert "1 finished, 1 to train" in capsys.readouterr().out
    assert [row["script"] for row in rows] == ["mine.py", "other.py"]
    shutil.copy("mine.py", "lib")
    with pytest.raises(UsageError, match="have one name"):
        run_sweep("mine.py lib/mine.py")
