import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ENVIRONMENT, ROOT, run_script

import a3c_pseudocount
import ddpg
import dqn_atari
import frugalrl
import ppo
import ppo_continuous
import rainbow_atari
import sac
import sbeed
import td3
import td7
from frugalrl.flags import PER_COMMAND, flag

PONG = (
    "--env-id PongNoFrameskip-v4 --preset laptop --buffer-size 100 --total-timesteps 8 "
    "--eval-episodes 0"
)


def read(page):
    return (ROOT / page).read_text("utf-8")


@pytest.mark.parametrize("page", ["replay.md", "environments.md"])
def test_python_examples_run(page):
    (example,) = re.findall(r"```python\n(.*?)```", read(f"docs/{page}"), re.S)
    exec(example, {})


def test_the_page_on_ones_own_environment_trains_an_agent(capsys):
    page = read("docs/your-own-environment.md")
    Path("corridor.py").write_text(*re.findall(r"```python\n(.*?)```", page, re.S))
    for script, flags in re.findall(r"^python -m (\w+) (.*)", page, re.M):
        run_script(ROOT / f"{script}.py", flags)
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["success"] == 1
    assert min(result["lengths"]) == 8


def test_the_page_on_using_a_policy_runs():
    page = read("docs/using-a-policy.md")
    run_script(ROOT / "dqn_atari.py", f"{PONG} --run-dir runs/pong")
    for script, flags in re.findall(r"^python -m (\w+) (.*)", page, re.M):
        run_script(ROOT / f"{script}.py", flags.replace("20000", "200"))
    loop, atari, onnx = {}, {}, {}
    examples = re.findall(r"```python\n(.*?)```", page, re.S)
    for example, names in zip(examples, (loop, atari, onnx), strict=True):
        exec(example.replace("1000", "50"), names)
    assert loop["q_values"].argmax() == loop["action"]
    assert atari["agent"].obs.shape == (4, 4, 42, 42)
    atari.clear()  # or ale-py reports a leak at the exit
    assert onnx["actions"].shape == (5,)
    assert len(list(Path("runs").iterdir())) == 3


@pytest.mark.slow
def test_the_comparison_runs_as_printed():
    for name in ("ppo.py", "sweep.py", "report.py"):
        shutil.copy(ROOT / name, ".")
    page = read("docs/comparing.md")
    commands = "".join(re.findall(r"```\n(.*?)```\n", page, re.S))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        ["sh", "-ec", commands], env=os.environ | ENVIRONMENT | {"PATH": path}, check=True
    )
    assert Path("relu_ppo.py").read_text() != Path("ppo.py").read_text()
    assert [Path(file).exists() for file in re.findall(r"`(paper/.*?)`", page)] == [True] * 4
    assert "PPO with ReLU" in Path("paper/results.tex").read_text()


@pytest.mark.parametrize(
    ("script", "pages"),
    [
        (dqn_atari, "dqn"),
        (ppo, "ppo-discrete"),
        (ppo_continuous, "ppo"),
        (ddpg, "ddpg"),
        (td3, "ddpg td3"),
        (sac, "ddpg sac"),
        (a3c_pseudocount, "a3c"),
        (sbeed, "sbeed"),
        (rainbow_atari, "rainbow"),
        (td7, "td7"),
    ],
)
def test_every_flag_is_in_the_docs(script, pages):
    text = "".join(read(f"docs/{page}.md") for page in ["runs", "cluster", *pages.split()])
    named = set(re.findall(r"--[a-z0-9-]+", text.replace("--no-", "--")))
    assert {flag(name) for name in vars(script.Args())} <= named


@pytest.mark.parametrize(
    ("script", "heading"),
    [
        (dqn_atari, "DQN"),
        (ppo, "for discrete"),
        (ppo_continuous, "for continuous"),
        (ddpg, "DDPG"),
        (td3, "TD3"),
        (sac, "SAC"),
    ],
)
def test_the_cleanrl_page_has_each_flag_that_the_preset_changes(script, heading):
    sections = read("docs/coming-from-cleanrl.md").split("\n### ")[1:]
    (section,) = [text for text in sections if heading in text.splitlines()[0]]
    rows = re.findall(r"^\| `(--[a-z-]+)` \|", section, re.M)
    assert set(rows) == {flag(name) for name in script.PRESETS["cleanrl"].keys() - {"on_atari"}}


def test_the_resuming_page_names_each_flag_that_is_not_kept():
    (paragraph,) = [text for text in read("docs/resuming.md").split("\n\n") if "not kept" in text]
    assert {flag(name) for name in PER_COMMAND} <= set(re.findall(r"--[a-z-]+", paragraph))


def names_in_the_reference(prefix=""):
    return set(re.findall(rf"`{re.escape(prefix)}(\w+)", read("docs/reference.md")))


def public_members(kind):
    """Methods, properties, fields, and the attributes that a class sets on itself."""
    names = {*vars(kind), *inspect.get_annotations(kind)}
    names |= set(re.findall(r"\bself\.(\w+)(?:: \w+)? = ", inspect.getsource(kind)))
    return {name for name in names if not name.startswith("_")}


def test_every_public_name_is_in_the_reference():
    assert set(frugalrl.__all__) <= names_in_the_reference()


def test_every_member_of_a_run_is_in_the_reference():
    section = read("docs/reference.md").split("\n## TrainingRun\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `run\.(\w+)", section, re.M)
    assert set(rows) == public_members(frugalrl.TrainingRun)


@pytest.mark.parametrize("name", ["Algorithm", "Envs", "Step", "Spec", "Layout", "Rollout"])
def test_every_member_is_in_the_reference(name):
    named = names_in_the_reference() | names_in_the_reference("envs.")
    assert public_members(getattr(frugalrl, name)) <= named


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda page: page.name,
)
def test_every_relative_link_resolves(page):
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
