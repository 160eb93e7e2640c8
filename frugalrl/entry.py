"""`main`: it sets the process up, and does what a script's command line asks for."""

import gc
import os
import runpy
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from frugalrl import config, devices, migrate, serialize, system, user_code
from frugalrl.agent import training_script
from frugalrl.algorithm import Algorithm
from frugalrl.args import ArgsT, Presets, RunArgs
from frugalrl.command_line import named_flags, peek, read_args, remark_on_earlier_runs
from frugalrl.errors import exit_statuses, warn
from frugalrl.evaluate import evaluate_saved_model, load_trained
from frugalrl.run import dry_run
from frugalrl.run_dir import locate_model
from frugalrl.terminal import say

_SWEEP_REQUEST = "FRUGALRL_CHECK_SWEEP"  # a sweep sets it, to have the script check its runs
_is_training_script = ContextVar("is_training_script", default=False)


def main(
    args_type: type[ArgsT],
    presets: Presets,
    train: Callable[[ArgsT], object],
    *,
    algorithm: Algorithm,
) -> None:
    devices.set_xla_flags()
    if not algorithm.acts_ahead:
        devices.compute_in_calling_thread()

    with exit_statuses():
        if _SWEEP_REQUEST in os.environ:
            from frugalrl.sweep import answer_sweep

            answer_sweep(
                os.environ[_SWEEP_REQUEST],
                read_args=partial(read_args, args_type, presets),
                dry_run=partial(dry_run, algorithm=algorithm),
                find_gpus=devices.free_memory_of_gpus,
            )
            return
        args: Any = read_args(args_type, presets, sys.argv[1:])
        if args.device == "cpu" or not devices.has_card():
            system.keep_freed_memory()
        devices.choose(args.device)
        devices.keep_compilations()
        gc.freeze()  # or each full collection would search all that the imports made
        if args.evaluate is not None:
            _use_saved_model(algorithm, args)
            return
        if remark := remark_on_earlier_runs(args, presets, sys.argv[1:]):
            say(remark)
        dry_run(args, algorithm) if args.dry_run else train(args)


def evaluate_with_training_code() -> None:
    """For a report: the script that trained the model answers this process's command line."""
    argv = sys.argv[1:]
    with exit_statuses():
        _run_training_script(str(peek(argv, "evaluate")), trusted="--trust-code" in argv)


def _use_saved_model(algorithm: Algorithm, args: Any) -> None:
    if _hands_over(args, sys.argv[1:]):
        _run_training_script(args.evaluate, args.trust_code)
    elif args.export is None:
        evaluate_saved_model(algorithm, args)
    else:
        from frugalrl import export

        path = export.check_path(args.export)
        export.write(load_trained(algorithm, args), path)


def _hands_over(args: RunArgs, argv: list[str]) -> bool:
    """A later version of the script that trained the model leaves it to that one, and says so."""
    now = user_code.of_command(args)
    run_dir, model = locate_model(str(args.evaluate))
    described = config.read(run_dir, "--evaluate")
    theirs = user_code.fingerprints_of_model(run_dir, described, serialize.notes_of(model).code)
    if any(map(migrate.is_of_first_release, user_code.scripts_with(run_dir, theirs[""]))):
        return False
    ours = now.fingerprints()
    modules = [name for name in ours if name and theirs.get(name, ours[name]) != ours[name]]
    changed = [now.script.name] * (ours[""] != theirs[""]) + modules
    is_later_version = now.script.name == described["script"]
    names_environment = changed == modules and "env_id" in named_flags(argv)
    if changed and is_later_version and not (names_environment or _is_training_script.get()):
        say(
            f"{user_code.have_changed(changed)} since this model was trained, so the run's copy "
            "evaluates it. To use today's code, give the script another name."
        )
        return True
    if modules:
        copies = run_dir / user_code.FOLDER
        warn(f"{user_code.have_changed(modules)} since this run trained. See {copies}")
    return False


def _run_training_script(evaluated: str, trusted: bool) -> None:
    token = _is_training_script.set(True)
    try:
        with training_script(evaluated, trusted) as script:
            runpy.run_path(str(script), run_name="__main__")
    finally:
        _is_training_script.reset(token)
