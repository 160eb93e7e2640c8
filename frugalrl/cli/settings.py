"""Where the values of the flags that a command does not name come from.

A new run takes them from its preset and the script. A run that is continued or evaluated keeps its
own, so that the script's defaults are free to improve.
"""

import dataclasses
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from frugalrl import flags
from frugalrl.cli import parsing
from frugalrl.envs import lookup
from frugalrl.errors import UsageError, warn
from frugalrl.flags import ArgsT, RunArgs, flag, spelled
from frugalrl.storage import code, config, files, folder

Presets = Mapping[str, Mapping[str, Any]]
_ON_ATARI = "on_atari"  # in a preset or in `Args`, the values that differ there


def read_args(args_type: type[ArgsT], presets: Presets, argv: list[str]) -> ArgsT:
    preset = parsing.peek(argv, "preset")
    if (evaluated := parsing.peek(argv, "evaluate")) is not None:
        if preset is not None:
            raise UsageError(
                "--preset does not go with --evaluate, which uses the run's own settings"
            )
        return parsing.parse(args_type, _of_evaluated_run(args_type, evaluated), argv)

    if run_dir := parsing.peek(argv, "run_dir"):
        if not (files.typed_path(run_dir) / config.NAME).exists():
            return parsing.parse(args_type, _of_new_run(args_type, presets, preset, argv), argv)
    else:
        args = parsing.parse(args_type, _of_new_run(args_type, presets, preset, argv), argv)
        run_dir = args.run_dir or str(folder.default_path(args))
        if not all(Path(run_dir, name).exists() for name in (config.NAME, folder.CHECKPOINTS)):
            return args

    earlier = config.read(files.typed_path(run_dir), "--run-dir")
    if config.foreign_flags(earlier, args_type):  # another script's run, which will be refused
        return parsing.parse(args_type, _of_new_run(args_type, presets, preset, argv), argv)
    kept = _kept(args_type, config.settings(earlier)) | {"run_dir": run_dir}
    if preset not in (None, kept.get("preset")):
        kept |= _for_task(_of_preset(presets, preset), kept["env_id"])
    return parsing.parse(args_type, kept, argv)


def remark_on_earlier_runs(args: RunArgs, presets: Presets, argv: list[str]) -> str | None:
    """What a continued run keeps, or else where a run is that this command may have meant."""
    named = parsing.named_flags(argv)
    if args.run_dir:
        defaults = {field.name: field.default for field in dataclasses.fields(args)}
        defaults |= _changes(type(args), presets.get(args.preset or "", {}), args.env_id)
        kept = {
            name: value
            for name, value in flags.learning_settings(args).items()
            if name not in named and value != defaults[name]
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


def warn_of_changed_modules(args: RunArgs) -> None:
    """For --evaluate, which may be given another script, but hardly ever another environment."""
    run_dir, _ = folder.locate_model(str(args.evaluate))
    theirs = code.of_run(run_dir, config.read(run_dir, "--evaluate")).fingerprints()
    ours = code.of_command(args).fingerprints()
    if changed := [name for name in ours if name and theirs.get(name, ours[name]) != ours[name]]:
        warn(f"{code.have_changed(changed)} since this run trained. See {run_dir / code.FOLDER}")


def _of_new_run(
    args_type: type[RunArgs], presets: Presets, preset: str | None, argv: list[str]
) -> dict[str, Any]:
    chosen = _of_preset(presets, preset)
    usual = chosen.get("env_id") or getattr(args_type, "env_id", "")
    return _changes(args_type, chosen, parsing.peek(argv, "env_id") or usual)


def _changes(args_type: type[RunArgs], preset: Mapping[str, Any], env_id: str) -> dict[str, Any]:
    """What replaces the defaults: the script's own values for Atari, and then the preset."""
    own = {_ON_ATARI: getattr(args_type, _ON_ATARI, {})}
    return _for_task(own, env_id) | _for_task(preset, env_id)


def _for_task(values: Mapping[str, Any], env_id: str) -> dict[str, Any]:
    general = dict(values)
    special = general.pop(_ON_ATARI, {})
    return general | special if special and lookup.is_atari(env_id) else general


def _of_preset(presets: Presets, preset: str | None) -> Mapping[str, Any]:
    if preset is not None and preset not in presets:
        known = ", ".join(presets) or "(this script has no presets)"
        raise UsageError(f"--preset {preset} is not one of: {known}")
    return presets[preset] if preset else {}


def _of_evaluated_run(args_type: type[RunArgs], evaluated: str) -> dict[str, Any]:
    run_dir, _ = folder.locate_model(evaluated)
    earlier = config.read(run_dir, "--evaluate")
    if foreign := config.foreign_flags(earlier, args_type):
        raise UsageError(
            f"--evaluate {evaluated}: that run has {foreign[0]}, which this script lacks. "
            "Use the copy of the script in the run's folder."
        )
    return _kept(args_type, config.learning_settings(earlier))


def _kept(args_type: type[RunArgs], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The stored values, and for each flag that the run never knew, the one it had in effect."""
    values = flags.former_values(args_type)
    per_command = flags.PER_COMMAND - flags.redefined(args_type)
    for name in {field.name for field in dataclasses.fields(args_type)} & stored.keys():
        # A default such as a Path is stored as text, and is better taken as it stands.
        is_default = name in values and config.as_stored(values[name]) == stored[name]
        if name not in per_command and not is_default:
            values[name] = stored[name]
    return values


def _typed(values: Mapping[str, Any]) -> str:
    return " ".join(f"{flag(name)} {spelled(value)}" for name, value in values.items())
