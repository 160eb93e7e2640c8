"""The user's code behind a run: the script and its modules, and the run's copies of them."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from frugalrl.errors import UsageError
from frugalrl.flags import RunArgs, learning_settings
from frugalrl.storage import config, files, imports, inputs
from frugalrl.storage.fingerprints import fingerprint

FOLDER = "imported_code"


class Code(NamedTuple):
    script: Path
    modules: imports.Modules
    folder: Path | None = None  # of a run's copies of the modules

    def fingerprints(self) -> dict[str, str]:
        """The script's own has no name, as a script may be renamed."""
        return {name: fingerprint(file) for name, file in {"": self.script, **self.modules}.items()}

    def described(self) -> config.Config:
        """For config.json."""
        roots = (file.parents[place.count("/")] for place, file in self.modules.items())
        return {"modules": list(self.modules), "module_folders": sorted(set(map(str, roots)))}


def of_command(args: RunArgs) -> Code:
    words = [word for _, word in named_in(learning_settings(args))]
    script = config.script_of(args)
    return Code(script, imports.users_modules(script, words))


def named_in(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each flag and word that names a module."""
    named = []
    for name, value in sorted(settings.items()):
        for word in value if isinstance(value, tuple | list) else [value]:
            if name in ("env_id", "env_wrappers"):
                is_code = ":" in str(word).removeprefix("ale_py:")
            else:
                is_code = isinstance(word, str) and bool(imports.named_by([word]))
            named += [(name, word)] * is_code
    return named


def of_run(run_dir: Path, described: config.Config) -> Code:
    modules = {place: run_dir / FOLDER / place for place in described.get("modules", [])}
    return Code(run_dir / described["script"], modules, run_dir / FOLDER if modules else None)


def fingerprints_of_model(
    run_dir: Path, described: config.Config, noted: dict[str, str] | None
) -> dict[str, str]:
    """`noted` are those in its file, which earlier releases did not write."""
    return noted or described.get("first_code") or of_run(run_dir, described).fingerprints()


def scripts_with(run_dir: Path, wanted: str) -> list[Path]:
    """The run's copies that have this fingerprint."""
    return [path for path in sorted(run_dir.glob("*.py")) if fingerprint(path) == wanted]


def of_model(run_dir: Path, described: config.Config, noted: dict[str, str] | None) -> Code:
    """The version in the run's folder that trained it."""
    wanted = fingerprints_of_model(run_dir, described, noted)
    script = next(iter(scripts_with(run_dir, wanted[""])), None)
    for folder in [run_dir / FOLDER, *sorted(run_dir.glob(f"{FOLDER}_earlier_*"))]:
        modules = {place: folder / place for place in wanted if place}
        if script and Code(script, modules).fingerprints() == wanted:
            return Code(script, modules, folder if modules else None)
    raise UsageError(
        f"{run_dir} no longer holds the code that trained this model. To play it with other "
        "code, use --evaluate with a script of another name, or `load` with script="
    )


def changes(run_dir: Path, described: config.Config, now: Code) -> list[str]:
    """The files that do something else than the run's copies, and the data that has changed."""
    theirs, ours = of_run(run_dir, described).fingerprints(), now.fingerprints()
    names = sorted({*theirs, *ours}) if "modules" in described else [""]  # the first release's
    edited = [name or now.script.name for name in names if theirs.get(name) != ours.get(name)]
    return edited + inputs.changed(described.get("inputs", {}))


def keep(run_dir: Path, now: Code) -> None:
    """Copy it into the run's folder, beside any earlier version."""
    copy = run_dir / now.script.name
    if copy.exists() and copy.read_bytes() != now.script.read_bytes():
        files.set_aside(copy, "earlier")
    if not copy.exists():
        files.copy(now.script, copy)

    kept = run_dir / FOLDER
    there = {p.relative_to(kept).as_posix(): p.read_bytes() for p in importable_in(kept)}
    if there == {place: file.read_bytes() for place, file in now.modules.items()}:
        for place, file in now.modules.items():
            if files.is_private(file):  # perhaps only since the copy was made
                (kept / place).chmod(0o600)
        return
    partial = run_dir / f"{files.PARTIAL}{FOLDER}"
    shutil.rmtree(partial, ignore_errors=True)
    for place, file in now.modules.items():
        (partial / place).parent.mkdir(parents=True, exist_ok=True)
        files.copy(file, partial / place)
    if kept.exists():
        files.set_aside(kept, "earlier")
    if now.modules:
        partial.rename(kept)


def importable_in(folder: Path) -> list[Path]:
    """All its files, but for Python's own caches and what editors hide there."""
    walk = os.walk(folder, followlinks=True)
    paths = [Path(parent, name) for parent, _, names in walk for name in names]
    left_out = (".", "__pycache__")
    return [
        p for p in paths if not any(x.startswith(left_out) for x in p.relative_to(folder).parts)
    ]


def is_as_in(folders: list[str], kept: Code) -> bool:
    """Whether an import from these folders would give a run's modules as they were."""

    def is_intact(place: str, copy: Path) -> bool:
        found = (fingerprint(Path(folder, place)) for folder in folders)
        return next(filter(None, found), "") == fingerprint(copy)

    return all(is_intact(*module) for module in kept.modules.items())


def have_changed(names: list[str]) -> str:
    """For a message."""
    listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
    return f"{listed} {'have' if names[1:] else 'has'} changed"
