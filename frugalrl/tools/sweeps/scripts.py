"""The scripts of a sweep: where they are, where their runs go, and whether they have changed."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from frugalrl.errors import UsageError, warn
from frugalrl.storage import code, config
from frugalrl.tools.sweeps import checking


def find(given: Sequence[Path]) -> list[Path]:
    """Each is a file, or the bare name of an installed script."""
    scripts: dict[str, Path] = {}
    for script in map(_found, given):
        if other := scripts.get(script.stem):
            raise UsageError(
                f"{other} and {script} have one name, so their runs could not be told apart"
            )
        scripts[script.stem] = script
    return list(scripts.values())


def check(
    scripts: Sequence[Path], request: checking.Request, env: Mapping[str, str]
) -> checking.Answer:
    """The answers of all, with each run named by its place in the sweep's folder."""
    out, runs = Path(request.out), []
    shipped: dict[str, str] = {}
    for script in scripts:
        home = _home(script, out, is_alone=len(scripts) == 1)
        try:
            answer = checking.ask(script, request._replace(out=str(out / home)), env)
        except UsageError as error:
            raise UsageError(f"for {script}, {error}") if scripts[1:] else error from None
        runs += [run._replace(name=str(home / run.name)) for run in answer.runs]
        shipped |= answer.code
    return checking.Answer(runs, answer.gpus, shipped)


def check_for_old_code(runs: Sequence[checking.Planned], out: Path, keeps_old: bool) -> None:
    """A report of yesterday's runs must not pass for one of today's code."""
    old = [run for run in runs if run.changed]
    if not old:
        return
    changes = code.have_changed(sorted({name for run in old for name in run.changed}))
    since = f"{changes} since {len(old)} of the runs in {out} began"
    if not keeps_old:
        raise UsageError(
            f"{since}, so their results are those of the earlier code. Nothing was started. To "
            "train anew, choose another --out. To keep them, add --keep-old-runs."
        )
    warn(f"{since}. They are kept, and unfinished ones go on with the new code.")


def _found(given: Path) -> Path:
    if given.is_file():
        return given
    if str(given).isidentifier() and (module := find_spec(str(given))) and module.origin:
        return Path(module.origin)
    raise UsageError(f"there is no script {given}")


def _home(script: Path, out: Path, is_alone: bool) -> Path:
    """Of several, each has a folder. A script that has runs in this sweep stays with them."""
    if any(out.glob(f"{script.stem}/*/{config.NAME}")):
        return Path(script.stem)
    has_runs_on_top = any(
        (run.parent / script.name).exists() for run in out.glob(f"*/{config.NAME}")
    )
    return Path() if is_alone or has_runs_on_top else Path(script.stem)
