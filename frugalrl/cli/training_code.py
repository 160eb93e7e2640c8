"""Runs a folder's copy of the code that trained a model. Importing this does not import JAX."""

import runpy
import shutil
import sys
import tempfile
import types
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

import gymnasium as gym

from frugalrl.cli import parsing
from frugalrl.cli.exits import exit_statuses
from frugalrl.errors import warn
from frugalrl.flags import RunArgs
from frugalrl.logs.terminal import say
from frugalrl.storage import code, config, folder, models, trust, upgrading
from frugalrl.storage.fingerprints import fingerprint

_is_playing = ContextVar("is_playing", default=False)


@contextmanager
def script_of(evaluated: str, trusted: bool) -> Iterator[Path]:
    """The script that trained this model. In the block, it finds the modules that it had."""
    run_dir, model = folder.locate_model(evaluated)
    described = config.read(run_dir, "load:")
    kept = code.of_model(run_dir, described, models.notes_of(model).code)
    kept = kept._replace(script=upgrading.script_that_runs(kept.script, trust.HOME))
    folders = trust.users_folders(run_dir, described, kept, trusted)
    with ExitStack() as stack:
        # The originals serve while they are as they were, because data files may lie beside them.
        needs_copies = kept.folder and not code.is_as_in(folders, kept)
        if needs_copies and kept.folder:
            copy = stack.enter_context(tempfile.TemporaryDirectory(prefix="frugalrl-"))
            unsigned = shutil.ignore_patterns(".*", "__pycache__*")
            shutil.copytree(kept.folder, copy, ignore=unsigned, dirs_exist_ok=True)
            folders = [copy, *folders]
        stack.enter_context(importing_from([*folders, str(trust.HOME)]))
        if needs_copies or _differs_from_imported(kept):
            stack.enter_context(_apart({Path(place).parts[0] for place in kept.modules}))
        yield kept.script.resolve()


def play() -> None:
    """Has that script answer this process's command line, which holds --evaluate."""
    argv = sys.argv[1:]
    evaluated = str(parsing.peek(argv, "evaluate"))
    with exit_statuses():
        _play(evaluated, trusted="--trust-code" in argv)


def plays_instead(args: RunArgs, argv: list[str]) -> bool:
    """For --evaluate: if this is a later version of the run's script, the run's own copy plays."""
    evaluated, now = str(args.evaluate), code.of_command(args)
    run_dir, model = folder.locate_model(evaluated)
    described = config.read(run_dir, "--evaluate")
    theirs = code.fingerprints_of_model(run_dir, described, models.notes_of(model).code)
    if any(upgrading.is_of_first_release(x) for x in code.scripts_with(run_dir, theirs[""])):
        return False
    ours = now.fingerprints()
    modules = [name for name in ours if name and theirs.get(name, ours[name]) != ours[name]]
    changed = [now.script.name] * (ours[""] != theirs[""]) + modules
    is_later_version = now.script.name == described["script"]
    names_environment = changed == modules and "env_id" in parsing.named_flags(argv)
    if changed and is_later_version and not (names_environment or _is_playing.get()):
        say(
            f"{code.have_changed(changed)} since this model was trained, so the run's copy plays "
            "it. To play with today's code, give the script another name."
        )
        _play(evaluated, args.trust_code)
        return True
    if modules:
        warn(f"{code.have_changed(modules)} since this run trained. See {run_dir / code.FOLDER}")
    return False


@contextmanager
def importing_from(folders: list[str]) -> Iterator[None]:
    path, sys.path = sys.path, [*folders, *sys.path]
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # into the user's folders
    try:
        yield
    finally:
        sys.path, sys.dont_write_bytecode = path, writes_none


def _play(evaluated: str, trusted: bool) -> None:
    token = _is_playing.set(True)
    try:
        with script_of(evaluated, trusted) as script:
            runpy.run_path(str(script), run_name="__main__")
    finally:
        _is_playing.reset(token)


def _differs_from_imported(kept: code.Code) -> bool:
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
