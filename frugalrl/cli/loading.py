"""From a run's folder to an agent: its script is imported, and asked for what it would evaluate."""

import itertools
import os
import sys
import types
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from frugalrl.cli import settings, training_code
from frugalrl.errors import UsageError
from frugalrl.flags import RunArgs, flag
from frugalrl.run import evaluation
from frugalrl.run.agent import Agent
from frugalrl.run.algorithm import Algorithm

_numbers = itertools.count(1)


def load(
    run: str | os.PathLike[str],
    script: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    *,
    trust_code: bool = False,
    **flags: str | Sequence[str],
) -> Agent:
    """The best model of this run folder, or this model file in one.

    It runs the folder's copy of the code that trained the model, or else your `script`. That of a
    run which is not known to be yours needs `trust_code`. `seed` is for sampling, and is the run's
    by default. `flags` replace the run's, as in `env_kwargs=["api_key=..."]`.
    """
    argv = [f"--evaluate={os.fspath(run)}", *["--trust-code"] * trust_code]
    for name, value in flags.items():
        argv += [flag(name), *([value] if isinstance(value, str) else value)]
    with ExitStack() as stack:
        if script:
            path = Path(script).expanduser().resolve()
            stack.enter_context(training_code.importing_from([str(path.parent)]))
        else:
            path = stack.enter_context(training_code.script_of(os.fspath(run), trust_code))
        if not path.is_file():
            raise UsageError(f"load: there is no script {path}. Name one with script=")
        module = _imported(path)
        args = settings.read_args(_args_type(module), {}, argv)
        trained = evaluation.load_trained(_algorithm(module), args)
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


def _algorithm(module: types.ModuleType) -> Algorithm:
    algorithms = [value for value in vars(module).values() if isinstance(value, Algorithm)]
    if not algorithms:
        raise UsageError(f"load: {module.__file__} must define its ALGORITHM outside any function")
    return getattr(module, "ALGORITHM", algorithms[-1])
