"""Where the values of the flags that a command does not name come from.

A new run takes them from its preset and the script. A run that is continued or evaluated keeps its
own, so that the script's defaults are free to improve.
"""

import dataclasses
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from frugalrl import credentials, flags
from frugalrl.cli import parsing
from frugalrl.errors import UsageError
from frugalrl.flags import ArgsT, Presets, RunArgs, flag, spelled
from frugalrl.storage import code, config, files, folder, trust


def read_args(args_type: type[ArgsT], presets: Presets, argv: list[str]) -> ArgsT:
    preset = parsing.peek(argv, "preset")
    if (evaluated := parsing.peek(argv, "evaluate")) is not None:
        if preset is not None:
            raise UsageError(
                "--preset does not go with --evaluate, which uses the run's own settings"
            )
        return _of_evaluated_run(args_type, evaluated, argv)

    def of_new_run() -> ArgsT:
        defaults = flags.preset_values(args_type, presets, preset, parsing.peek(argv, "env_id"))
        return parsing.parse(args_type, defaults, argv)

    if run_dir := parsing.peek(argv, "run_dir"):
        if not (files.typed_path(run_dir) / config.NAME).exists():
            return _with_credentials(of_new_run())
    else:
        args = _with_credentials(of_new_run())
        run_dir = args.run_dir or str(folder.default_path(args))
        if not all(Path(run_dir, name).exists() for name in (config.NAME, folder.CHECKPOINTS)):
            return args

    earlier = config.read(files.typed_path(run_dir), "--run-dir")
    if config.foreign_flags(earlier, args_type):  # another script's run, which will be refused
        return of_new_run()
    kept = _kept(args_type, config.settings(earlier)) | {"run_dir": run_dir}
    if preset not in (None, kept.get("preset")):
        kept |= flags.for_task(flags.of_preset(presets, preset), kept["env_id"])
    args = parsing.parse(args_type, kept, argv)
    _check_named_code(args, presets, argv, files.typed_path(run_dir), earlier)
    return _with_credentials(args)


def remark_on_earlier_runs(args: RunArgs, presets: Presets, argv: list[str]) -> str | None:
    """What a continued run keeps, or else where a run is that this command may have meant."""
    named = parsing.named_flags(argv)
    if args.run_dir:
        defaults = {field.name: field.default for field in dataclasses.fields(args)}
        preset = args.preset if args.preset in presets else None
        defaults |= flags.preset_values(type(args), presets, preset, args.env_id)
        kept = {
            name: value
            for name, value in flags.stored_settings(args, only_learning=True).items()
            if name not in named and getattr(args, name) != defaults[name]
        }
        return f"The run keeps what it was started with: {_typed(kept)}" if kept else None
    if folder.default_path(args).exists():
        return None

    now, edited, shorter = code.of_command(args), [], []
    for path, earlier in folder.runs_of_experiment(args):
        others, changed = config.other_values(earlier, args), code.changes(path, earlier, now)
        if not changed and "total_timesteps" in others and not config.differences(earlier, args):
            shorter.append((others["total_timesteps"], path))
        # With this code from its start, a run with other values is just another experiment.
        was_edited = changed or any(path.glob("*_earlier_*.py"))
        is_meant = earlier["settings"]["preset"] == args.preset and named.isdisjoint(others)
        if was_edited and is_meant and not (others and folder.is_finished(path)):
            edited.append((path, others, changed))
    if shorter:
        steps, path = max(shorter)
        return (
            f"This is a new run, from step 0. To extend the same one of {steps:,} steps instead, "
            f"add --run-dir {shlex.quote(str(path))}"
        )
    if not edited:
        return None
    path, others, changed = min(edited, key=lambda candidate: len(candidate[1]))
    what = ["The script" if name == now.script.name else name for name in changed or ["The script"]]
    return (
        f"{code.have_changed(what)}, so this is a new run. To continue the old one"
        f"{f', which has {_typed(others)}' if others else ''}, "
        f"add --run-dir {shlex.quote(str(path))}"
    )


def _of_evaluated_run(args_type: type[ArgsT], evaluated: str, argv: list[str]) -> ArgsT:
    run_dir, _ = folder.locate_model(evaluated)
    earlier = config.read(run_dir, "--evaluate")
    if foreign := config.foreign_flags(earlier, args_type):
        raise UsageError(
            f"--evaluate {evaluated}: that run has {foreign[0]}, which this script lacks. "
            "Use the copy of the script in the run's folder."
        )
    args = parsing.parse(args_type, _kept(args_type, config.learning_settings(earlier)), argv)
    _check_named_code(args, {}, argv, run_dir, earlier)
    return _with_credentials(args)


def _check_named_code(
    args: RunArgs, presets: Presets, argv: list[str], run_dir: Path, earlier: config.Config
) -> None:
    """Modules that neither the command nor the script names come from the run's folder."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    own = [pair for values in (defaults, *presets.values()) for pair in code.named_in(values)]
    typed = parsing.named_flags(argv)
    for name, word in code.named_in(flags.learning_settings(args)):
        is_typed = name in typed and (name != "env_kwargs" or any(word in x for x in argv))
        if not (args.trust_code or is_typed or (name, word) in own):
            trust.require_own_names(run_dir, earlier, word)


def _with_credentials(args: ArgsT) -> ArgsT:
    for name, value in vars(args).items():
        for word in value if isinstance(value, tuple) else [value]:
            if credentials.HIDDEN in str(word):
                raise UsageError(
                    f"a run does not store credentials, so give this one again: {flag(name)} {word}"
                )
    return args


def _kept(args_type: type[RunArgs], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The stored values, and for each flag that the run never knew, the one it had in effect."""
    values = flags.former_values(args_type)
    shown = credentials.hidden_settings(values)
    for name in {field.name for field in dataclasses.fields(args_type)} & stored.keys():
        # A default such as a Path is stored as text, and is better taken as it stands.
        is_default = name in values and config.as_stored(shown[name]) == stored[name]
        if name not in flags.PER_COMMAND and not is_default:
            values[name] = stored[name]
    return values


def _typed(values: Mapping[str, Any]) -> str:
    return " ".join(f"{flag(name)} {spelled(value)}" for name, value in values.items())
