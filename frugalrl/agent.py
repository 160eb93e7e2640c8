"""A trained model in use: `load` runs the code that trained it, and gives an `Agent`."""

from __future__ import annotations

import functools
import itertools
import os
import shutil
import sys
import tempfile
import types
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from numpy.typing import ArrayLike

from frugalrl import config, devices, migrate, serialize, trust, user_code
from frugalrl.algorithm import Algorithm, Policy, reset_carry
from frugalrl.args import RunArgs, flag
from frugalrl.command_line import read_args
from frugalrl.envs import wrappers
from frugalrl.envs.translate import Translator
from frugalrl.errors import UsageError
from frugalrl.evaluate import AFTERWARDS, Trained, load_trained, step_keys
from frugalrl.fingerprint import fingerprint
from frugalrl.run_dir import locate_model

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
    devices.set_xla_flags()
    argv = [f"--evaluate={os.fspath(run)}", *["--trust-code"] * trust_code]
    for name, value in flags.items():
        argv += [flag(name), *([value] if isinstance(value, str) else value)]
    with ExitStack() as stack:
        if script:
            path = Path(script).expanduser().resolve()
            stack.enter_context(importing_from([str(path.parent)]))
        else:
            path = stack.enter_context(training_script(os.fspath(run), trust_code))
        if not path.is_file():
            raise UsageError(f"load: there is no script {path}. Name one with script=")
        module = _imported(path)
        args = read_args(_args_type(module), {}, argv)
        trained = load_trained(_algorithm(module), args)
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


class Agent:
    """What `frugalrl.load` gives. Row i of each batch must come from the same environment."""

    def __init__(self, trained: Trained, seed: int) -> None:
        if trained.algorithm.policy is None:
            raise UsageError("load: the script's Algorithm has no `policy` to act with")
        self.model = trained.model
        self.obs: Any = None  # the last batch, as the network saw it
        self.carry: Any = None  # a recurrent policy's, after it
        self._policy = Policy(trained.algorithm, trained.args)
        self._keys = step_keys((seed, AFTERWARDS))
        self._first_carry = functools.lru_cache(maxsize=1)(self._policy.init_carry)
        self._starts: np.ndarray | None = None  # None before a first batch, of any size
        self._statistics = trained.notes.statistics
        # Without `make_envs`, observations and actions pass as they are.
        self._translator = Translator(trained.envs) if trained.envs else None
        self._normalizer = trained.envs.normalizer() if trained.envs else None
        stacks_frames = self._translator is not None and self._translator.stacks_frames
        self._remembers = stacks_frames or self._policy.is_recurrent()

    def act(self, obs: Any, masks: Any = None, *, sample: bool | None = None) -> np.ndarray:
        """The environment's actions, for a vector environment's batch or a list of observations.

        With `sample` False they are greedy, with True drawn, and by default as in an evaluation.
        """
        if sample is not None and not self._policy.takes_sample:
            raise UsageError(
                "this script's policy has no `sample` argument, so it acts only as in an "
                "evaluation. Give `load` a script whose policy has one."
            )
        self.obs, starts = self._observed(obs, masks)
        first = self._first_carry(len(starts))
        carry = first if starts.all() else reset_carry(first, self.carry, starts)
        options = {} if sample is None else {"sample": bool(sample)}
        key = next(self._keys)
        actions, self.carry = self._policy.act(self.model, self.obs, key, carry, **options)
        self._starts = np.zeros(len(starts), bool)
        return self._translator.decode(np.array(actions)) if self._translator else np.array(actions)

    def freeze(self, env: gym.Env) -> gym.Env:
        """Give the model's statistics to the wrappers of `env`, and leave normalising to those."""
        if missing := self._statistics.keys() - wrappers.statistics_of(env).keys():
            raise UsageError(
                f"freeze: wrap the environment as in training. It lacks {min(missing)}"
            )
        self._normalizer = None
        return wrappers.Frozen(env, self._statistics)

    def reset(self, which: ArrayLike | None = None) -> None:
        """Forget the episodes of these rows, given as a boolean for each; by default of all."""
        if which is None or self._starts is None:
            self._starts = None
            return
        which = np.atleast_1d(which)
        if which.dtype != bool or which.shape != self._starts.shape:
            raise UsageError(f"reset takes a boolean for each of {len(self._starts)} rows: {which}")
        self._starts = self._starts | which

    def _observed(self, obs: Any, masks: Any) -> tuple[Any, np.ndarray]:
        """As the network sees them, and which rows start an episode."""
        if (translator := self._translator) is None:
            batch = jax.tree.map(lambda *rows: np.array(rows), *obs) if type(obs) is list else obs
            return batch, self._starts_of(len(jax.tree.leaves(batch)[0]))
        raw = translator.read(self._normalizer.of_batch(obs) if self._normalizer else obs, masks)
        starts = self._starts_of(len(raw.arrays[0]))
        return translator.convert(translator.prepare(raw, starts)), starts

    def _starts_of(self, size: int) -> np.ndarray:
        if self._starts is None or not self._remembers:
            return np.ones(size, bool)
        if size != len(self._starts):
            raise UsageError(
                f"this agent remembers {len(self._starts)} episodes, and the batch has {size} "
                "rows. Call agent.reset() before a batch of another size."
            )
        return self._starts


# The code that trained a model


@contextmanager
def training_script(evaluated: str, trusted: bool) -> Iterator[Path]:
    """The script that trained this model. In the block, it finds the modules that it had."""
    run_dir, model = locate_model(evaluated)
    described = config.read(run_dir, "load:")
    kept = user_code.of_model(run_dir, described, serialize.notes_of(model).code)
    kept = kept._replace(script=migrate.script_that_runs(kept.script, trust.HOME))
    folders = trust.users_folders(run_dir, described, kept, trusted)
    with ExitStack() as stack:
        # The originals serve while they are as they were, because data files may lie beside them.
        needs_copies = kept.folder and not user_code.is_as_in(folders, kept)
        if needs_copies and kept.folder:
            copy = stack.enter_context(tempfile.TemporaryDirectory(prefix="frugalrl-"))
            unsigned = shutil.ignore_patterns(".*", "__pycache__*")
            shutil.copytree(kept.folder, copy, ignore=unsigned, dirs_exist_ok=True)
            folders = [copy, *folders]
        stack.enter_context(importing_from([*folders, str(trust.HOME)]))
        if needs_copies or _differs_from_imported(kept):
            stack.enter_context(_apart({Path(place).parts[0] for place in kept.modules}))
        yield kept.script.resolve()


@contextmanager
def importing_from(folders: list[str]) -> Iterator[None]:
    path, sys.path = sys.path, [*folders, *sys.path]
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # into the user's folders
    try:
        yield
    finally:
        sys.path, sys.dont_write_bytecode = path, writes_none


def _differs_from_imported(kept: user_code.Code) -> bool:
    """Whether the run's modules are others than an `import` of the user's would give."""
    for place, copy in kept.modules.items():
        name = place.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and fingerprint(Path(file)) != fingerprint(copy):
            return True
    return False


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
