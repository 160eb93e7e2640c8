"""From the words of a command line to a script's `Args`."""

import argparse
import ast
import dataclasses
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING
from typing import Any, get_type_hints

import tyro

from frugalrl.errors import UsageError
from frugalrl.flags import AlgorithmArgs, ArgsT, flag, whole_number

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

    usual = {f.name: f.default for f in dataclasses.fields(args_type) if f.default is not MISSING}
    default = args_type(**usual | dict(defaults))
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
    args: Any = tyro.cli(args_type, args=argv, default=default, registry=registry)
    if isinstance(default, AlgorithmArgs) and default.env_kwargs and args.env_kwargs:
        args = dataclasses.replace(args, env_kwargs=_by_key(default.env_kwargs, args.env_kwargs))
    return args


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
