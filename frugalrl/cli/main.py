"""From a command line to training, an evaluation or a memory plan."""

import gc
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from frugalrl.cli import settings, training_code
from frugalrl.cli.exits import exit_statuses
from frugalrl.compute import allocator, devices, jax_settings
from frugalrl.flags import ArgsT, Presets
from frugalrl.logs.terminal import say
from frugalrl.run import evaluation
from frugalrl.run.algorithm import Algorithm
from frugalrl.run.training import open_run

_SWEEP_REQUEST = "FRUGALRL_CHECK_SWEEP"  # a sweep sets it, to have the script check its runs


def main(
    args_type: type[ArgsT],
    presets: Presets,
    train: Callable[[ArgsT], object],
    *,
    algorithm: Algorithm,
) -> None:
    if not algorithm.acts_ahead:
        jax_settings.compute_in_calling_thread()

    with exit_statuses():
        if _SWEEP_REQUEST in os.environ:
            from frugalrl.tools.sweeps import checking

            read_args = partial(settings.read_args, args_type, presets)
            checking.answer(os.environ[_SWEEP_REQUEST], read_args, partial(plan_only, algorithm))
            return
        args = settings.read_args(args_type, presets, sys.argv[1:])
        if args.device == "cpu" or not devices.has_card():
            allocator.keep_freed_memory()
        devices.choose(args.device)
        jax_settings.keep_compilations()
        gc.freeze()  # or each full collection would search all that the imports made
        if args.evaluate is not None:
            _use_saved(algorithm, args)
            return
        if remark := settings.remark_on_earlier_runs(args, presets, sys.argv[1:]):
            say(remark)
        plan_only(algorithm, args) if args.dry_run else train(args)


def _use_saved(algorithm: Algorithm, args: Any) -> None:
    if training_code.plays_instead(args, sys.argv[1:]):
        return
    if args.export is None:
        evaluation.evaluate(algorithm, args)
        return
    from frugalrl.tools import export

    path = export.check_wish(args.export)
    export.write(evaluation.load_trained(algorithm, args), path)


def plan_only(algorithm: Algorithm, args: Any) -> None:
    with open_run(args, algorithm):  # which prints the plan of a dry run
        pass
