"""Has the script itself check every run of a sweep, in one process, before any of them starts."""

import dataclasses
import io
import json
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from frugalrl.cluster import shipping
from frugalrl.compute import devices, jobs, memory
from frugalrl.errors import UsageError, explanation
from frugalrl.flags import RunArgs, flag
from frugalrl.storage import code, config, files
from frugalrl.storage.folder import RunFolder
from frugalrl.tools.sweeps import grid

VARIABLE = "FRUGALRL_CHECK_SWEEP"  # the path of a request, which `frugalrl.main` then answers
_GPU_CONTEXT_BYTES = 600e6
_MOST_PROBLEMS = 10


class Request(NamedTuple):
    out: str
    fixed: list[str]
    axes: list[str]
    combinations: list[list[str]]
    seeds: int
    on_cluster: bool = False


class Planned(NamedTuple):
    name: str
    flags: list[str]
    steps: int
    is_finished: bool
    changed: list[str]  # the files that differ from its copies
    ram: float = 0
    gpu_memory: float = 0
    script: str = ""


class Answer(NamedTuple):
    runs: list[Planned]
    gpus: dict[str, int]  # the free memory of each
    code: shipping.Code  # that a cluster's nodes need


def ask(script: Path, request: Request, env: Mapping[str, str]) -> Answer:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "request.json"
        files.write_json(path, request._asdict())
        # With --help, a program that is not built on FrugalRL does not start to train.
        arguments, log = [str(script), "--help"], Path(folder) / "log"
        jobs.run_all([job := jobs.Job("check", arguments, log, env={**env, VARIABLE: str(path)})])
        answer = json.loads(path.read_bytes())
    if job.status:
        raise UsageError(f"{script} does not run: {job.cause()}")
    if "problems" not in answer:
        raise UsageError(f"{script} does not call frugalrl.main, so it cannot be swept")
    if problems := answer["problems"]:
        raise UsageError("\n".join(["nothing was started.", *problems]))
    runs = [Planned(*run)._replace(script=str(script)) for run in answer["runs"]]
    return Answer(runs, answer["gpus"], answer["code"])


def answer(
    request_file: str, read_args: Callable[[list[str]], RunArgs], plan: Callable[[Any], object]
) -> None:
    """In the script's process."""
    path = Path(request_file)
    request = Request(**json.loads(path.read_bytes()))
    memory.is_for_a_cluster = request.on_cluster
    problems: dict[str, str] = {}  # each with the first combination that has it
    runs: dict[str, Planned] = {}
    modules: dict[str, Path] = {}
    trials: list[tuple[list[str], RunArgs, list[str]]] = []

    def attempt(combination: list[str], check: Callable[..., None], *given: Any) -> None:
        if len(problems) < _MOST_PROBLEMS and (problem := _problem_in(check, *given)):
            problems.setdefault(problem, shlex.join(combination))

    def check_flags(combination: list[str]) -> None:
        first = read_args([*request.fixed, *combination])
        unfinished: dict[str, RunArgs] = {}
        if request.on_cluster:  # also those that are imported only later
            modules.update(code.of_command(first).modules)
        if unknown := [name for name in request.axes if name not in vars(first)]:
            raise UsageError(f"--grid: {flag(unknown[0])} is not the whole name of a setting")
        for seed in range(first.seed, first.seed + request.seeds):
            name = grid.run_name(
                {axis: vars(first)[axis] for axis in request.axes} | {"seed": seed}
            )
            run_dir = str(Path(request.out) / name)
            flags = [*request.fixed, *combination, f"--seed={seed}", f"--run-dir={run_dir}"]
            has_begun = (Path(run_dir) / config.NAME).exists()  # and keeps its own settings
            args = read_args(flags) if has_begun else first
            args = dataclasses.replace(args, seed=seed, run_dir=run_dir, dry_run=True)
            run_folder = RunFolder(args)
            is_finished, changed = run_folder.is_finished(), run_folder.changed_code()
            runs[name] = Planned(name, flags, args.total_timesteps, is_finished, changed)
            unfinished |= {} if is_finished else {name: args}
        if unfinished:
            trials.append((combination, next(iter(unfinished.values())), list(unfinished)))

    loaded: list[int] = []  # bytes, after the first trial

    def try_dry(args: RunArgs, names: list[str]) -> None:
        memory.newest_plan.clear()
        plan(args)
        loaded.append(psutil.Process().memory_info().rss)
        ram, device = (memory.total(memory.newest_plan, place) for place in ("RAM", "device"))
        for name in names:
            runs[name] = runs[name]._replace(
                ram=loaded[0] + ram, gpu_memory=_GPU_CONTEXT_BYTES + device
            )

    for combination in request.combinations:
        attempt(combination, check_flags, combination)
    for combination, args, names in [] if problems else trials:  # slower: they compile
        attempt(combination, try_dry, args, names)
    listed = [
        f"With {flags}: {problem}" if flags else problem for problem, flags in problems.items()
    ]
    shipped = {place: str(file) for place, file in modules.items()}
    shipped |= shipping.own_code(Path(sys.argv[0]).resolve()) if request.on_cluster else {}
    found = Answer(list(runs.values()), devices.free_memory_of_gpus(), shipped)
    files.write_json(path, {"problems": listed, **found._asdict()})


def _problem_in(check: Callable[..., None], *given: Any) -> str | None:
    printed = io.StringIO()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(printed):
            check(*given)
    except UsageError as error:
        return str(error)
    except SystemExit as error:
        if error.code != 2:
            raise
        # tyro has printed its complaint in a box.
        words = re.sub(r"[\u2500-\u257f]|\x1b\[[\d;]*m", " ", printed.getvalue()).split()
        return " ".join(words).partition(" For full helptext")[0]
    except Exception as error:
        return explanation(error) or f"{type(error).__name__}: {error}"
    return None
