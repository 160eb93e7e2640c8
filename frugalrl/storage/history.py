"""Taking a run's logs and best model back, or forward, to what they were at a checkpoint.

Logs only grow, so a checkpoint notes just their lengths. Before a log is cut, each checkpoint that
would lose rows gets its own copy, so that --resume-from can still reach it.
"""

import filecmp
import re
from pathlib import Path

from frugalrl.errors import warn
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
        if name == folder.METRICS:
            wanted = wanted[: wanted.rfind(b"\n") + 1]  # or the next row would be glued on
            if len(wanted) < lengths.get(name, 0):
                warn(f"{log} has lost rows since the checkpoint. Training is not affected.")
            if present and not target:
                files.set_aside(log, "abandoned")
                continue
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
        files.set_aside(best, "abandoned")
    if saved and not best.exists():
        files.copy(saved, best)


def _logs(run_dir: Path) -> list[Path]:
    """Other writers of events add their host to the name."""
    events = run_dir.glob(f"{folder.EVENTS}*")
    ours = [
        log for log in events if re.fullmatch(r"\d+\.\d+", log.name.removeprefix(folder.EVENTS))
    ]
    return [*run_dir.glob(folder.METRICS), *ours]
