"""From a command line to a script's `Args`, and the text of --help.

A new run takes the flags that the command does not name from its preset and the script. A run that
is continued or evaluated keeps its own, so that the script's defaults are free to improve.
"""

import argparse
import ast
import dataclasses
import difflib
import inspect
import io
import itertools
import re
import shlex
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import MISSING
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import tyro
from rich.table import Column, Table

from frugalrl import config, credentials, files, trust, user_code
from frugalrl.args import (
    PER_COMMAND,
    ActorArgs,
    AlgorithmArgs,
    ArgsT,
    CompiledArgs,
    OffPolicyArgs,
    Presets,
    RunArgs,
    flag,
    for_task,
    former_values,
    learning_settings,
    of_preset,
    preset_values,
    spelled,
    stored_settings,
    whole_number,
)
from frugalrl.errors import UsageError
from frugalrl.run_dir import (
    default_path,
    is_finished,
    locate_model,
    runs_of_experiment,
    runs_of_seeds,
)
from frugalrl.terminal import console, say

_MEANING_OF_WEIGHTS = (
    "normalize_obs",
    "normalize_rewards",
    "obs_epsilon",
    "obs_std",
    "embed_states",
    "dim_still_pixels",
)


def read_args(args_type: type[ArgsT], presets: Presets, argv: list[str]) -> ArgsT:
    preset = peek(argv, "preset")
    if (evaluated := peek(argv, "evaluate")) is not None:
        if preset is not None:
            raise UsageError(
                "--preset does not go with --evaluate, which uses the run's own settings"
            )
        return _of_evaluated_run(args_type, evaluated, argv)

    def of_new_run() -> ArgsT:
        defaults = preset_values(args_type, presets, preset, peek(argv, "env_id"))
        if source := peek(argv, "init_from"):
            defaults |= _of_source(args_type, source)
        return parse(args_type, defaults, argv)

    if run_dir := peek(argv, "run_dir"):
        folder = files.typed_path(run_dir)
        seeds = runs_of_seeds(run_dir) if issubclass(args_type, CompiledArgs) else []
        if not ((folder / config.NAME).exists() or seeds):
            return _with_credentials(of_new_run())
        folder = folder if (folder / config.NAME).exists() else seeds[0]
    else:
        args = _with_credentials(of_new_run())
        run_dir = args.run_dir or str(default_path(args))
        if not all(Path(run_dir, name).exists() for name in (config.NAME, files.CHECKPOINTS)):
            return args
        folder = Path(run_dir)

    earlier = config.read(folder, "--run-dir")
    if config.foreign_flags(earlier, args_type):  # another script's run, which will be refused
        return of_new_run()
    kept = _kept(args_type, config.settings(earlier)) | {"run_dir": run_dir}
    if issubclass(args_type, CompiledArgs) and not peek(argv, "run_dir"):
        del kept["run_dir"]  # each seed finds its own
    elif folder != files.typed_path(run_dir) and "seed" not in named_flags(argv):
        kept["num_seeds"] = len(runs_of_seeds(run_dir))
    if preset not in (None, kept.get("preset")):
        kept |= for_task(of_preset(presets, preset), kept["env_id"])
    args = parse(args_type, kept, argv)
    _check_named_code(args, presets, argv, folder, earlier)
    return _with_credentials(args)


def remark_on_earlier_runs(args: RunArgs, presets: Presets, argv: list[str]) -> str | None:
    """What a continued run keeps, or else where a run is that this command may have meant."""
    named = named_flags(argv)
    if args.run_dir:
        defaults = {field.name: field.default for field in dataclasses.fields(args)}
        preset = args.preset if args.preset in presets else None
        defaults |= preset_values(type(args), presets, preset, args.env_id)
        kept = {
            name: value
            for name, value in stored_settings(args, only_learning=True).items()
            if name not in named and getattr(args, name) != defaults[name]
        }
        return f"The run keeps what it was started with: {_typed(kept)}" if kept else None
    if args.fresh or default_path(args).exists():
        return None

    now, edited, shorter = user_code.of_command(args), [], []
    for path, earlier in runs_of_experiment(args):
        others, changed = config.other_values(earlier, args), user_code.changes(path, earlier, now)
        if not changed and "total_timesteps" in others and not config.differences(earlier, args):
            shorter.append((others["total_timesteps"], path))
        # With this code from its start, a run with other values is just another experiment.
        was_edited = changed or any(path.glob("*_earlier_*.py"))
        is_meant = earlier["settings"]["preset"] == args.preset and named.isdisjoint(others)
        if was_edited and is_meant and not (others and is_finished(path)):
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
        f"{user_code.have_changed(what)}, so this is a new run. To continue the old one"
        f"{f', which has {_typed(others)}' if others else ''}, "
        f"add --run-dir {shlex.quote(str(path))}"
    )


def _of_evaluated_run(args_type: type[ArgsT], evaluated: str, argv: list[str]) -> ArgsT:
    run_dir, _ = locate_model(evaluated)
    earlier = config.read(run_dir, "--evaluate")
    if foreign := config.foreign_flags(earlier, args_type):
        raise UsageError(
            f"--evaluate {evaluated}: that run has {foreign[0]}, which this script lacks. "
            "Use the copy of the script in the run's folder."
        )
    args = parse(args_type, _kept(args_type, config.learning_flags(earlier)), argv)
    _check_named_code(args, {}, argv, run_dir, earlier)
    return _with_credentials(args)


def _of_source(args_type: type[RunArgs], source: str) -> dict[str, Any]:
    """Weights suit only the inputs that they learned from, such as raw vectors."""
    with suppress(UsageError):  # --init-from says what is wrong, if the run still needs its source
        earlier = config.read(locate_model(source)[0], "--init-from")
        kept = _kept(args_type, config.settings(earlier))
        return {name: kept[name] for name in _MEANING_OF_WEIGHTS if name in kept}
    return {}


def _check_named_code(
    args: RunArgs, presets: Presets, argv: list[str], run_dir: Path, earlier: config.Config
) -> None:
    """Modules that neither the command nor the script names come from the run's folder."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    own = [pair for values in (defaults, *presets.values()) for pair in user_code.named_in(values)]
    typed = named_flags(argv)
    for name, word in user_code.named_in(learning_settings(args)):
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
    values = former_values(args_type)
    shown = credentials.hidden_settings(values)
    for name in {field.name for field in dataclasses.fields(args_type)} & stored.keys():
        # A default such as a Path is stored as text, and is better taken as it stands.
        is_default = name in values and config.as_stored(shown[name]) == stored[name]
        if name not in PER_COMMAND and not is_default:
            values[name] = stored[name]
    return values


def _typed(values: Mapping[str, Any]) -> str:
    return " ".join(f"{flag(name)} {spelled(value)}" for name, value in values.items())


# The words, as people and wandb's sweeps type them

_CLEANRL_NAMES = {
    "--cuda": "--device=gpu",
    "--no-cuda": "--device=cpu",
    "--no_cuda": "--device=cpu",
}


def peek(argv: Sequence[str], name: str) -> str | None:
    """The value of one flag that decides the defaults of the others."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    spellings = dict.fromkeys([flag(name), f"--{name}"])
    parser.add_argument(*spellings, nargs="?")  # a missing value is for `parse` to report
    value = getattr(parser.parse_known_args(argv)[0], name)
    return None if value == "None" else value  # as tyro reads it, and wandb's agent writes it


def named_flags(argv: Sequence[str]) -> set[str]:
    """The fields that these words set."""
    words = [word.partition("=")[0] for word in argv if word.startswith("--")]
    names = {word.removeprefix("--").replace("-", "_") for word in words}
    return names | {name.removeprefix("no_") for name in names}


def parse(args_type: type[ArgsT], defaults: Mapping[str, Any], argv: Sequence[str]) -> ArgsT:
    usual = {f.name: f.default for f in dataclasses.fields(args_type) if f.default is not MISSING}
    default = args_type(**usual | dict(defaults))
    if "--help" in argv or "-h" in argv:
        _print_help(default)
        sys.exit()
    hints = get_type_hints(args_type)
    switches = {flag(name) for name, hint in hints.items() if hint is bool}
    lists = {flag(name) for name, hint in hints.items() if _is_list_of_numbers(hint)}
    texts = {flag(name) for name, hint in hints.items() if _is_list_of_texts(hint)}
    argv = _unfold_texts(argv, texts)
    argv = _unfold_lists(_fold_switches(argv, switches), lists)
    if "cuda" not in hints:
        argv = [_CLEANRL_NAMES.get(word, word) for word in _fold_switches(argv, {"--cuda"})]
    for name in ("env_kwargs", "env_wrappers", "log_info"):
        argv = _gather(argv, flag(name))
    args: Any = _by_tyro(default, argv)
    if isinstance(default, AlgorithmArgs) and default.env_kwargs and args.env_kwargs:
        args = dataclasses.replace(args, env_kwargs=_by_key(default.env_kwargs, args.env_kwargs))
    return args


def _by_tyro(default: ArgsT, argv: Sequence[str]) -> ArgsT:
    """tyro reads the words into a plain twin of `Args`, whose own checks then run outside it."""
    hints = get_type_hints(type(default), include_extras=True)
    values = {f.name: getattr(default, f.name) for f in dataclasses.fields(default) if f.init}
    twin = dataclasses.make_dataclass("Args", [(name, hints[name]) for name in values])
    read = partial(tyro.cli, twin, default=twin(**values), registry=_with_whole_numbers())

    def accepted(words: Sequence[str]) -> Any:
        with redirect_stderr(io.StringIO()), suppress(SystemExit):
            return read(args=words)

    if (parsed := accepted(argv)) is None:
        starts = [i for i, word in enumerate(argv) if i == 0 or word.startswith("--")]
        each_flag = [argv[start:end] for start, end in itertools.pairwise([*starts, len(argv)])]
        for words in each_flag if accepted([]) else []:  # or else a flag with no default is missing
            if not accepted(words) and (mistake := _mistake_in(words, type(default))):
                raise UsageError(mistake)
        parsed = read(args=argv)  # with a rarer kind of flag, tyro says what is wrong, and exits
    try:
        return type(default)(**vars(parsed))
    except ValueError as error:  # from a check of the script's own
        raise UsageError(str(error)) from error


def _with_whole_numbers() -> tyro.constructors.ConstructorRegistry:
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def _(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
        if info.type is not int:
            return None
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar="INT",
            instance_from_str=lambda words: whole_number(words[0]),
            is_instance=lambda value: isinstance(value, int),
            str_from_instance=lambda value: [str(value)],
        )

    return registry


def _mistake_in(words: Sequence[str], args_type: type) -> str | None:
    """In one flag that was refused."""
    hints = {flag(name): hint for name, hint in get_type_hints(args_type).items()}
    hints |= {f"--no-{name[2:]}": bool for name, hint in hints.items() if hint is bool}
    name = words[0].partition("=")[0].replace("_", "-")
    if name.partition(".")[0] not in hints:
        nearest = ", ".join(difflib.get_close_matches(name, hints))
        return f"{name} is not a flag. " + (f"Nearest: {nearest}." if nearest else "See --help.")
    wanted = (
        "true, false or nothing" if hints.get(name) is bool else _what_it_takes(hints.get(name))
    )
    return wanted and f"{shlex.join(words)}: {name} takes {wanted}"


def _what_it_takes(hint: Any) -> str | None:
    """None for the rarer types that tyro reads."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        each = list(filter(None, map(_what_it_takes, parts)))
        return ", or ".join(each) if len(each) == len(parts) else None
    if origin is Literal:
        return f"one of {', '.join(map(str, parts))}"
    if origin is tuple and parts[1:] == (...,) and (each_value := _what_it_takes(parts[0])):
        return f"a list, with each value {each_value}"
    words = {int: "a whole number", float: "a number", str: "one word", Path: "a path"}
    return (words | {NoneType: "None"}).get(hint)


def _by_key(earlier: Sequence[str], typed: Sequence[str]) -> tuple[str, ...]:
    """Each KEY=VALUE replaces only the earlier one with that key."""
    words = {word.partition("=")[0]: word for word in [*earlier, *typed]}
    return tuple(words.values())


def _is_list_of_numbers(hint: Any) -> bool:
    return hint in (tuple[int, ...], tuple[int, ...] | None, tuple[float, ...])


def _is_list_of_texts(hint: Any) -> bool:
    return hint in (tuple[str, ...], tuple[str, ...] | None)


def _unfold_texts(argv: Sequence[str], texts: set[str]) -> list[str]:
    """Turn `--log_info=['a', 'b']`, as wandb's agent passes a stored list, into words."""
    unfolded: list[str] = []
    for word in argv:
        name, _, value = word.partition("=")
        words = [word]
        if name.replace("_", "-") in texts and value.startswith("["):
            with suppress(ValueError, SyntaxError):
                words = [name, *map(str, ast.literal_eval(value))]
        unfolded += words
    return unfolded


def _fold_switches(argv: Sequence[str], switches: set[str]) -> list[str]:
    """Turn `--track=True` and `--track false`, as wandb sweeps pass them, into tyro's bare form."""
    folded: list[str] = []
    for word in argv:
        name, _, value = word.partition("=")
        for part in [name, value] if value and name.replace("_", "-") in switches else [word]:
            last = folded[-1].replace("_", "-") if folded else ""
            if last in switches and part.lower() in ("false", "0"):
                folded[-1] = "--no-" + last.removeprefix("--")
            elif not (last in switches and part.lower() in ("true", "1")):
                folded.append(part)
    return folded


def _unfold_lists(argv: Sequence[str], lists: set[str]) -> list[str]:
    """Turn `--sizes=[64, 64]`, as wandb sweeps pass it, and `--frame-size 96x64` into words."""
    unfolded: list[str] = []
    in_list = False
    for word in argv:
        if word.startswith("--"):
            name, _, values = word.partition("=")
            in_list = name.replace("_", "-") in lists
            unfolded.append(name if in_list else word)
        else:
            values = word
            unfolded += [] if in_list else [word]
        if in_list:
            if re.search(r"\d,0\d\d\b|\b\d,\d{3}\b", values):
                raise UsageError(f"{name} {values}: is that one number or several? Use spaces.")
            unfolded += re.findall(r"[^\s,x()\[\]]+", values)
    return unfolded


def _gather(argv: Sequence[str], name: str) -> list[str]:
    """Turn `--name a --name b` into `--name a b`. Of a repeated flag, tyro keeps only the last."""
    others: list[str] = []
    gathered: list[str] = []
    is_its = False
    for word in argv:
        if word.startswith("--"):
            typed, _, value = word.partition("=")
            if is_its := typed.replace("_", "-") == name:
                gathered = gathered or [name]
                gathered += [value] if value else []
                continue
        (gathered if is_its else others).append(word)
    return others + gathered


# Help


def _print_help(default: RunArgs) -> None:
    """The script's own flags come first. A comment between the fields of `Args` heads a group."""
    hints = get_type_hints(type(default))
    names = [field.name for field in dataclasses.fields(default)]
    if not all(hints[name] is bool or _what_it_takes(hints[name]) for name in names):
        tyro.cli(type(default), args=["--help"], default=default)  # it knows the rarer types
    groups: dict[str, dict[str, str]] = {}
    shared = [RunArgs, AlgorithmArgs, OffPolicyArgs, ActorArgs, CompiledArgs]
    own = [kind for kind in type(default).__mro__ if kind not in shared]
    for kind in own + [kind for kind in shared if isinstance(default, kind)]:
        for heading, name, text in _described_fields(kind):
            if not any(name in group for group in groups.values()):
                groups.setdefault(heading, {})[name] = text
    if undescribed := set(names) - {name for group in groups.values() for name in group}:
        groups["Others"] = dict.fromkeys(sorted(undescribed), "")
    shown = stored_settings(default)
    say(f"usage: {Path(sys.argv[0]).name} [FLAGS]\n\n{_docstring_of(type(default))}")
    for heading, group in groups.items():
        table = Table(Column(width=30, overflow="fold"), "", box=None, show_header=False)
        for name, text in group.items():
            if name in shown:
                typed = flag(name) + (f", {flag(f'no_{name}')}" if hints[name] is bool else "")
                if any(get_origin(x) is Literal for x in [hints[name], *get_args(hints[name])]):
                    text += f"; {_what_it_takes(hints[name])}"
                table.add_row(typed, f"{text} (default: {spelled(shown[name]) or 'none'})")
        say(f"\n{heading}:")
        console.print(table, soft_wrap=False)


def _described_fields(kind: type) -> Iterator[tuple[str, str, str]]:
    """The heading, the name and the help of each field that this class itself declares."""
    try:
        source = textwrap.dedent(inspect.getsource(kind))
    except (OSError, TypeError):  # such as `object`, or a class that was typed at a prompt
        return
    [definition], lines, heading = ast.parse(source).body, source.splitlines(), "The algorithm"
    body: list[Any] = getattr(definition, "body", [])
    for node, after in itertools.pairwise([*body, None]):
        if isinstance(node, ast.AnnAssign):
            above = [line.strip() for line in reversed(lines[: node.lineno - 1])]
            comments = itertools.takewhile(lambda line: line.startswith("#"), above)
            comment = " ".join(line.lstrip("# ") for line in reversed(list(comments)))
            behind = lines[(node.end_lineno or 0) - 1].encode()[node.end_col_offset :].decode()
            text = getattr(after.value, "value", None) if isinstance(after, ast.Expr) else None
            heading = comment if comment and text else heading
            text = text or behind.strip("# ") or comment
            yield heading, ast.unparse(node.target), " ".join(text.split())


def _docstring_of(kind: type) -> str:
    """`dataclass` writes the signature where there is none."""
    text = inspect.getdoc(kind) or ""
    return "" if text.startswith(f"{kind.__name__}(") else text
