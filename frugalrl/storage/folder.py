"""Which folder a command's run lives in, and the claim that keeps other processes out of it."""

import fcntl
import hashlib
import itertools
import json
import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO

from frugalrl.errors import UsageError
from frugalrl.flags import RunArgs, learning_settings
from frugalrl.storage import config, files

BEST_MODEL = "best_model.npz"
FINAL_MODEL = "final_model.npz"
METRICS = "metrics.jsonl"
EVENTS = "events.out.tfevents."
SUMMARY = "summary.json"
ERROR = "traceback.txt"
CHECKPOINTS = "checkpoints"
LOCK = ".lock"
_TAIL_BYTES = 8192


class RunFolder:
    """Finds and checks the folder. Nothing is written before `create`."""

    def __init__(self, args: RunArgs, resumable: bool) -> None:
        self._args, self._resumable = args, resumable
        self._lock: IO[bytes] | None = None
        self._found: set[Path] | None = None  # what it held, if it was there before `create`
        self.path = Path(args.run_dir).expanduser() if args.run_dir else _default_path(args)
        if not resumable and not args.run_dir:  # such a script starts a new run each time
            numbered = (Path(f"{self.path}-{number}") for number in itertools.count(2))
            self.path = next(p for p in itertools.chain([self.path], numbered) if not p.exists())
        self.earlier: config.Config | None = None  # of the run that is there already
        try:
            self._check()
            if self.earlier and not args.dry_run:
                self._claim()
        except OSError as error:
            raise UsageError(f"--run-dir: cannot use the run's folder: {error}") from error

    def create(self, protocol: str) -> config.Config:
        """Make the folder if need be, and describe this command in it."""
        try:
            if not self.earlier:
                self._found = set(self.path.iterdir()) if self.path.exists() else None
                self.path.mkdir(parents=True, exist_ok=True)
                self._claim()
            described = config.write(self.path, self._args, protocol, self.earlier)
            if self._resumable:
                (self.path / CHECKPOINTS).mkdir(exist_ok=True)
            self._copy_script()
        except OSError as error:
            raise UsageError(f"--run-dir: cannot make the run's folder: {error}") from error
        return described

    def undo_create(self) -> None:
        """Take back a new run that could not start."""
        for path in set(self.path.iterdir()) - (self._found or set()):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if self._found is None:
            self.path.rmdir()

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def is_finished(self) -> bool:
        """Whether the run there has done all that this command asks for."""
        with suppress(FileNotFoundError, ValueError):
            summary = json.loads((self.path / SUMMARY).read_bytes())
            return summary["finished"] and summary["global_step"] >= self._args.total_timesteps
        return False

    def hint_at_older_script(self) -> str | None:
        """How to continue a run that differs from this new one only in its script's text."""
        if self.earlier or self._args.run_dir:
            return None
        others = self.path.parent.glob(f"{self.path.name.rpartition('__')[0]}__*/{CHECKPOINTS}")
        for other in sorted(others, key=lambda path: path.stat().st_mtime, reverse=True):
            with suppress(UsageError):
                theirs = config.read(other.parent, "--run-dir")
                same_length = theirs["settings"]["total_timesteps"] == self._args.total_timesteps
                is_same = same_length and not config.differences(theirs, self._args)
                if is_same and other.parent != self.path:
                    return (
                        "The script has changed, so this is a new run. To continue the old one, "
                        f"add --run-dir {shlex.quote(str(other.parent))}"
                    )
        return None

    def _check(self) -> None:
        where = f"--run-dir {self.path}"
        if self._resumable and (self.path / config.NAME).exists():
            self.earlier = config.read(self.path, "--run-dir")
            if differences := config.differences(self.earlier, self._args):
                raise UsageError(
                    f"{where} holds another run: {'; '.join(differences)}. "
                    "Repeat that run's flags, or choose another folder."
                )
            return
        script = config.script_of(self._args).name
        ours = (config.NAME, METRICS, SUMMARY, CHECKPOINTS, BEST_MODEL, script)
        for path in sorted(self.path.iterdir()) if self.path.exists() else []:
            if path.name in ours or path.name.startswith(EVENTS):
                raise UsageError(f"{where} already holds {path.name}. Choose another folder.")
        if self._args.resume_from is not None:
            raise UsageError(f"--resume-from: there is no run to resume in {self.path}")

    def _claim(self) -> None:
        self._lock = claim(self.path)
        if not self.earlier and (self.path / config.NAME).exists():  # since `_check`
            self.release()
            raise _in_use(self.path)

    def _copy_script(self) -> None:
        script = config.script_of(self._args)
        copy = self.path / script.name
        if copy.exists() and copy.read_bytes() != script.read_bytes():
            names = (copy.with_stem(f"{copy.stem}_earlier_{n}") for n in itertools.count(1))
            copy.rename(next(name for name in names if not name.exists()))
        if not copy.exists():
            files.copy(script, copy)


def claim(run_dir: Path) -> IO[bytes]:
    """Until the file is closed. The system ends the lock with the process, however that ends."""
    lock = (run_dir / LOCK).open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise _in_use(run_dir) from None
    return lock


def last_step(run_dir: Path) -> int:
    with suppress(OSError, IndexError), (run_dir / METRICS).open("rb") as metrics:
        metrics.seek(max(metrics.seek(0, 2) - _TAIL_BYTES, 0))
        return int(re.findall(rb'"global_step": (\d+),', metrics.read())[-1])
    return 0


def locate_model(evaluated: str) -> tuple[Path, Path]:
    """The run folder and the model file that `--evaluate` means."""
    path = Path(evaluated).expanduser()
    return (path.parent, path) if path.is_file() else (path, path / BEST_MODEL)


def _in_use(run_dir: Path) -> UsageError:
    return UsageError(
        f"{run_dir} is in use by another process. Wait for it, or give this run "
        "another --run-dir or --exp-name."
    )


def _default_path(args: RunArgs) -> Path:
    settings = json.dumps(learning_settings(args), sort_keys=True, default=str)
    digest = hashlib.sha256(settings.encode() + config.script_of(args).read_bytes()).hexdigest()
    name = f"{config.experiment_name(args)}__{args.env_id}__{args.seed}__{digest[:8]}"
    return Path("runs") / files.safe_name(name)
