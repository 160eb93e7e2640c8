"""Imports point one way."""

import ast
import subprocess
import sys

import pytest
from helpers import ROOT

import frugalrl

# Each may import only what stands before it.
LAYERS = "credentials errors flags storage logs compute envs cluster run tools cli".split()  # noqa: SIM905
UPWARDS = {"frugalrl.envs.lookup.is_atari"}  # `Args` asks it, as its defaults differ on Atari
SCRIPTS = [path for path in ROOT.glob("*.py") if path.stem not in ("replay", "sweep", "report")]
OURS = {path.stem for path in ROOT.glob("*.py")}


def imports(path):
    """Dotted names, wherever in the file they are imported."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_part_of_the_library_imports_only_those_below_it():
    for path in set(ROOT.glob("frugalrl/**/*.py")) - {ROOT / "frugalrl/__init__.py"}:
        own = LAYERS.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        for package, *rest in (name.split(".") for name in set(imports(path)) - UPWARDS):
            assert package not in OURS, path
            if package == "frugalrl":
                assert rest[0] in LAYERS[: own + 1], f"{path} imports {rest[0]}"


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_uses_no_other_script_and_only_public_names(script):
    names = [name.split(".") for name in imports(script)]
    assert {package for package, *_ in names} & OURS <= {"replay"}
    used = {rest[0] for package, *rest in names if package == "frugalrl" and rest}
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "frugalrl":
            used.add(node.attr)
    assert "open_run" in used
    assert used <= set(frugalrl.__all__)


def test_every_public_name_is_there():
    assert all(getattr(frugalrl, name) for name in frugalrl.__all__)


@pytest.mark.parametrize(
    ("program", "absent"),
    [
        ("import ddpg; ddpg.frugalrl.main", "ray frugalrl.cluster frugalrl.tools"),
        ("import report; from frugalrl.tools.reports import writing", "jax"),
    ],
)
def test_what_is_not_needed_is_not_loaded(program, absent):
    check = f"{program}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", check], cwd=ROOT, text=True).split()
    assert "frugalrl.storage" in loaded
    assert not set(absent.split()) & set(loaded)
