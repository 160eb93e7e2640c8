"""The user's code behind a run: the script and its modules, and the run's copies of them."""

import shutil
from pathlib import Path
from typing import NamedTuple

from frugalrl.flags import RunArgs, learning_settings
from frugalrl.storage import config, files, imports
from frugalrl.storage.fingerprints import fingerprint

FOLDER = "imported_code"


class Code(NamedTuple):
    script: Path
    modules: imports.Modules

    def fingerprints(self) -> dict[str, str]:
        """The script's own has no name, as a script may be renamed."""
        return {name: fingerprint(file) for name, file in {"": self.script, **self.modules}.items()}

    def described(self) -> config.Config:
        """For config.json."""
        roots = (file.parents[place.count("/")] for place, file in self.modules.items())
        return {"modules": list(self.modules), "module_folders": sorted(set(map(str, roots)))}


def of_command(args: RunArgs) -> Code:
    values = learning_settings(args).values()
    words = [word for value in values for word in (value if type(value) is tuple else [value])]
    script = config.script_of(args)
    return Code(script, imports.users_modules(script, [w for w in words if isinstance(w, str)]))


def of_run(run_dir: Path, described: config.Config) -> Code:
    modules = {place: run_dir / FOLDER / place for place in described.get("modules", [])}
    return Code(run_dir / described["script"], modules)


def changes(run_dir: Path, described: config.Config, now: Code) -> list[str]:
    """The files that do something else than the run's copies."""
    theirs, ours = of_run(run_dir, described).fingerprints(), now.fingerprints()
    names = sorted({*theirs, *ours}) if "modules" in described else [""]  # the first release's
    return [name or now.script.name for name in names if theirs.get(name) != ours.get(name)]


def keep(run_dir: Path, now: Code) -> None:
    """Copy it into the run's folder, beside any earlier version."""
    copy = run_dir / now.script.name
    if copy.exists() and copy.read_bytes() != now.script.read_bytes():
        files.set_aside(copy, "earlier")
    if not copy.exists():
        files.copy(now.script, copy)

    kept = run_dir / FOLDER
    there = {path.relative_to(kept).as_posix(): path.read_bytes() for path in kept.rglob("*.py")}
    sources = {place: file.read_bytes() for place, file in now.modules.items()}
    if there == sources:
        return
    partial = run_dir / f"{files.PARTIAL}{FOLDER}"
    shutil.rmtree(partial, ignore_errors=True)
    for place, source in sources.items():
        (partial / place).parent.mkdir(parents=True, exist_ok=True)
        files.write(partial / place, source)
    if kept.exists():
        files.set_aside(kept, "earlier")
    if sources:
        partial.rename(kept)


def search_path(run_dir: Path, described: config.Config) -> list[str]:
    """Where the run's script should find its modules.

    The originals come first while they are as they were, because data files may lie beside them.
    """
    folders = [described.get("script_folder"), *described.get("module_folders", [])]
    originals = [folder for folder in folders if folder]

    def is_intact(place: str, copy: Path) -> bool:
        found = (fingerprint(Path(folder, place)) for folder in originals)
        return next(filter(None, found), "") == fingerprint(copy)

    if all(is_intact(*module) for module in of_run(run_dir, described).modules.items()):
        return originals
    return [str(run_dir.resolve() / FOLDER), *originals]


def have_changed(names: list[str]) -> str:
    """For a message."""
    listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
    return f"{listed} {'have' if names[1:] else 'has'} changed"
