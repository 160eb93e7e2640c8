"""From a run's folder to an agent: its script is imported, and asked for what it would evaluate."""

import itertools
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from frugalrl.cli import settings
from frugalrl.cli.main import evaluate_only
from frugalrl.errors import UsageError
from frugalrl.flags import RunArgs
from frugalrl.run import evaluation
from frugalrl.run.agent import Agent
from frugalrl.run.algorithm import Algorithm
from frugalrl.storage import code, config, folder
from frugalrl.storage.fingerprints import fingerprint

_numbers = itertools.count(1)


def load(
    run: str | os.PathLike[str],
    script: str | os.PathLike[str] | None = None,
    seed: int | None = None,
) -> Agent:
    """The best model of this run folder, or this model file in one.

    It runs the folder's copy of the script and of its modules, or else your `script`.
    `seed` is for sampling. By default it is the run's.
    """
    run_dir, _ = folder.locate_model(os.fspath(run))
    described = config.read(run_dir, "load:")
    kept = code.of_run(run_dir, described)
    path = Path(script or kept.script).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"load: there is no script {path}. Name one with script=")

    with ExitStack() as stack:
        folders = [] if script else code.search_path(run_dir, described)
        stack.enter_context(_importing_from([str(path.parent), *folders]))
        if not script and _differs_from_todays(kept, folders):
            stack.enter_context(_apart({Path(place).parts[0] for place in kept.modules}))
        module = _imported(path)
        args = settings.read_args(_args_type(module), {}, [f"--evaluate={os.fspath(run)}"])
        trained = evaluation.ask_for_trained(_evaluate(module), args)
    return Agent(trained, args.seed if seed is None else seed)


def _imported(path: Path) -> types.ModuleType:
    """Under a name of its own, so that two runs' copies of one script can be loaded together."""
    module = types.ModuleType(f"{path.stem}_loaded_{next(_numbers)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look it up there
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _args_type(module: types.ModuleType) -> type[RunArgs]:
    classes = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, RunArgs)]
    own = [each for each in classes if each.__module__ == module.__name__]
    if not (own or hasattr(module, "Args")):
        raise UsageError(f"load: {module.__file__} has no Args, so it is no training script")
    return own[-1] if own else module.Args


def _evaluate(module: types.ModuleType) -> Callable[[Any], object]:
    algorithms = [value for value in vars(module).values() if isinstance(value, Algorithm)]
    if algorithms:
        return partial(evaluate_only, getattr(module, "ALGORITHM", algorithms[-1]))
    if hasattr(module, "evaluate"):  # as in the first release
        return module.evaluate
    raise UsageError(f"load: {module.__file__} must define its ALGORITHM outside any function")


def _differs_from_todays(kept: code.Code, folders: list[str]) -> bool:
    """Whether the run's modules are others than an `import` of the user's would give."""
    for place, copy in kept.modules.items():
        name = place.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and fingerprint(Path(file)) != fingerprint(copy):
            return True
    return any(Path(each).name == code.FOLDER for each in folders)


@contextmanager
def _importing_from(folders: list[str]) -> Iterator[None]:
    path, sys.path = sys.path, [*folders, *sys.path]
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # into the run's folder
    try:
        yield
    finally:
        sys.path, sys.dont_write_bytecode = path, writes_none


@contextmanager
def _apart(files_and_packages: set[str]) -> Iterator[None]:
    """These are imported anew in the block. Afterwards the user has their own again."""
    tops = {name.removesuffix(".py") for name in files_and_packages}

    def take_out() -> dict[str, types.ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in tops]
        return {name: sys.modules.pop(name) for name in names}

    users_modules, users_ids = take_out(), dict(gym.registry)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")
            yield
    finally:
        take_out()
        sys.modules.update(users_modules)
        gym.registry.clear()
        gym.registry.update(users_ids)
