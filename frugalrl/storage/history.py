"""Taking a run's logs and best model back, or forward, to what they were at a checkpoint.

Logs only grow, so a checkpoint notes just their lengths. Before a log is cut, each checkpoint that
would lose rows gets its own copy, so that --resume-from can still reach it.
"""

import filecmp
import itertools
from pathlib import Path

from frugalrl.storage import files, folder
from frugalrl.storage.checkpoints import Checkpoint, Checkpoints


def mark(run_dir: Path) -> dict[str, int]:
    """Sync the logs, and return their lengths."""
    for log in (logs := _logs(run_dir)):
        files.sync(log)
    return {log.name: log.stat().st_size for log in logs}


def rewind(run_dir: Path, checkpoints: Checkpoints, target: Checkpoint | None) -> None:
    """With no target, go back to the start. Being killed halfway does no harm."""
    lengths = target.manifest()["logs"] if target else {}
    others = [pair for pair in checkpoints.readable() if pair[0] != target]
    for name in {Path(name).name for name in lengths} | {log.name for log in _logs(run_dir)}:
        log = run_dir / name
        present = log.read_bytes() if log.exists() else b""
        wanted = present[: lengths.get(name, 0)]
        if target and (target.path / name).exists():
            wanted = (target.path / name).read_bytes()
        if wanted == present:
            continue
        for other, manifest in others:
            theirs = present[: manifest["logs"].get(name, 0)]
            if not wanted.startswith(theirs) and not (other.path / name).exists():
                files.write(other.path / name, theirs)
        files.write(log, wanted) if wanted else log.unlink()
    _rewind_best_model(run_dir, target.path / folder.BEST_MODEL if target else None)


def _rewind_best_model(run_dir: Path, saved: Path | None) -> None:
    best = run_dir / folder.BEST_MODEL
    saved = saved if saved and saved.exists() else None
    if best.exists() and not (saved and filecmp.cmp(best, saved, shallow=False)):
        # It may be the best that the user has, and no checkpoint need hold it.
        names = (best.with_stem(f"{best.stem}_abandoned_{n}") for n in itertools.count(1))
        best.rename(next(name for name in names if not name.exists()))
    if saved and not best.exists():
        files.copy(saved, best)


def _logs(run_dir: Path) -> list[Path]:
    return [*run_dir.glob(folder.METRICS), *run_dir.glob(f"{folder.EVENTS}*")]
