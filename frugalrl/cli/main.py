"""From a command line to a script's `train` or `evaluate`, and on to an exit status."""

import dataclasses
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from frugalrl import flags
from frugalrl.cli import parsing
from frugalrl.compute import jax_settings
from frugalrl.errors import UsageError, explanation
from frugalrl.flags import ArgsT
from frugalrl.storage import config, folder
from frugalrl.tools.sweeps import checking

Presets = Mapping[str, Mapping[str, Any]]


def main(
    args_type: type[ArgsT],
    presets: Presets,
    train: Callable[[ArgsT], object],
    evaluate: Callable[[ArgsT], object],
) -> None:
    with exit_statuses():
        if checking.VARIABLE in os.environ:
            checking.answer(partial(read_args, args_type, presets), train)
            return
        args = read_args(args_type, presets, sys.argv[1:])
        jax_settings.keep_compilations()
        gc.freeze()  # or each full collection would search all that the imports made
        (train if args.evaluate is None else evaluate)(args)


@contextmanager
def exit_statuses() -> Iterator[None]:
    """End the program with a message, in place of a traceback, where the cause is known."""
    try:
        yield
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if explanation(error) is None:
            raise
        notes = getattr(error, "__notes__", [])
        print(f"error: {explanation(error)}", *notes, sep="\n", file=sys.stderr)
        sys.exit(1)


def read_args(args_type: type[ArgsT], presets: Presets, argv: list[str]) -> ArgsT:
    """Flags override the settings of the run under `--evaluate`, or else those of the preset."""
    preset, evaluated = parsing.peek(argv, "preset"), parsing.peek(argv, "evaluate")
    if preset is not None and preset not in presets:
        known = ", ".join(presets) or "(this script has no presets)"
        raise UsageError(f"--preset {preset} is not one of: {known}")
    if evaluated is None:
        return parsing.parse(args_type, presets[preset] if preset else {}, argv)

    if preset is not None:
        raise UsageError("--preset does not go with --evaluate, which uses the run's own settings")
    run_dir, _ = folder.locate_model(evaluated)
    settings = config.learning_settings(config.read(run_dir, "--evaluate"))
    if foreign := settings.keys() - {field.name for field in dataclasses.fields(args_type)}:
        raise UsageError(
            f"--evaluate {evaluated}: that run has {flags.flag(min(foreign))}, which this script "
            "lacks. Use the copy of the script in the run's folder."
        )
    return parsing.parse(args_type, settings, argv)
