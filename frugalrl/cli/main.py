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
from frugalrl.flags import ArgsT, Presets, value_of
from frugalrl.logs.terminal import say
from frugalrl.run import evaluation
from frugalrl.run.algorithm import Algorithm, build_envs, jitted_init, policy_of
from frugalrl.run.training import open_run

_SWEEP_REQUEST = "FRUGALRL_CHECK_SWEEP"  # a sweep sets it, to have the script check its runs


def main(
    args_type: type[ArgsT],
    presets: Presets,
    train: Callable[[ArgsT], object],
    evaluate: Callable[[ArgsT], object] | None = None,
    *,
    algorithm: Algorithm | None = None,
) -> None:
    """Give the `algorithm`. Scripts of the first release give their `evaluate` in its place."""
    plan = train  # such a script's `Run` ends a dry run by itself
    if algorithm:
        plan = partial(plan_only, algorithm)
        evaluate = evaluate or partial(evaluate_only, algorithm)
        if not algorithm.acts_ahead:
            jax_settings.compute_in_calling_thread()
    if evaluate is None:
        raise TypeError("frugalrl.main needs the script's algorithm")

    with exit_statuses():
        if _SWEEP_REQUEST in os.environ:
            from frugalrl.tools.sweeps import checking

            read_args = partial(settings.read_args, args_type, presets)
            checking.answer(os.environ[_SWEEP_REQUEST], read_args, plan)
            return
        args = settings.read_args(args_type, presets, sys.argv[1:])
        device = value_of(args, "device") or "auto"
        if device == "cpu" or not devices.has_card():
            allocator.keep_freed_memory()
        devices.choose(device)
        jax_settings.keep_compilations()
        gc.freeze()  # or each full collection would search all that the imports made
        if args.evaluate is not None:
            _use_saved(args, evaluate)
            return
        if remark := settings.remark_on_earlier_runs(args, presets, sys.argv[1:]):
            say(remark)
        (plan if args.dry_run else train)(args)


def _use_saved(args: ArgsT, evaluate: Callable[[ArgsT], object]) -> None:
    if training_code.plays_instead(args, sys.argv[1:]):
        return
    if (file := value_of(args, "export")) is None:
        evaluate(args)
        return
    from frugalrl.tools import export

    path = export.check_wish(file)
    export.write(evaluation.ask_for_trained(evaluate, args), path)


def plan_only(algorithm: Algorithm, args: Any) -> None:
    with open_run(args, algorithm):  # which prints the plan of a dry run
        pass


def evaluate_only(algorithm: Algorithm, args: Any) -> None:
    with build_envs(algorithm.make_envs, args, 1, args.seed) as envs:
        untrained = jitted_init(algorithm.init_state, args, envs.describe())().model
    # With that one closed, as some simulators can be open only once.
    evaluation.evaluate_saved(args, envs, policy_of(algorithm, args), untrained)
