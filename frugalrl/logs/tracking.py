"""Rows of metrics, written to metrics.jsonl, TensorBoard and, with --track, wandb."""

import json
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from frugalrl import credentials
from frugalrl.errors import UsageError, warn
from frugalrl.flags import RunArgs, stored_settings
from frugalrl.storage import code, config, files, folder, models

_WANDB_FINISH_SECONDS = 60  # an outage must not keep a finished run's machine busy


class Tracker:
    """Writes on the calling thread, so that a checkpoint knows where each log ends."""

    def __init__(self, run_dir: Path, first_step: int) -> None:
        self._run_dir = run_dir
        self._wandb: Any = None
        self._described: config.Config = {}
        self._record = (run_dir / folder.METRICS).open("a", encoding="utf-8", buffering=1)
        self._events = RecordWriter(str(run_dir.resolve() / f"{folder.EVENTS}{time.time():.6f}"))
        self._events_flushed = time.monotonic()
        self._event(file_version="brain.Event:2")
        # A TensorBoard that is already open drops the later rows that it has read.
        self._event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def start_wandb(self, args: RunArgs, described: config.Config, is_new: bool) -> None:
        """A new run is refused if wandb will not have it. One under way goes on without."""
        import wandb  # slow to import, so only when asked for

        # Its console would capture the progress bar.
        settings = wandb.Settings(console="off", quiet=True, finish_timeout=_WANDB_FINISH_SECONDS)
        shown = stored_settings(args) | {"exp_name": config.experiment_name(args)}
        # A sweep's agent passes the config as flags, to a run that it has queued again.
        shown |= {"resume_from": None, "trust_code": False}
        argv, sys.argv = (
            sys.argv,
            list(map(credentials.hidden, sys.argv)),
        )  # wandb records the command
        try:
            self._wandb = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                id=described["wandb_id"],
                resume=None if is_new else "allow",
                name=self._run_dir.resolve().name,
                dir=self._run_dir,
                config=shown,
                allow_val_change=True,
                settings=settings,
            )
        except wandb.errors.Error as error:
            if is_new:
                raise UsageError(f"--track: {error}") from error
            warn(f"wandb did not start, and training goes on without it: {error}")
            return
        finally:
            sys.argv = argv
        files.write_json(self._run_dir / config.NAME, described | {"wandb_id": self._wandb.id})
        self._described = described
        paths = {path.resolve() for path in _public(code.of_run(self._run_dir, described))}
        with self._surviving_wandb():
            self._wandb.define_metric("*", step_metric="global_step")
            self._wandb.log_code(
                str(self._run_dir), include_fn=lambda path: Path(path).resolve() in paths
            )

    def log(self, step: int, wall_time: float, metrics: Mapping[str, float]) -> None:
        row = {"global_step": step, "wall_time": round(wall_time, 3), **metrics}
        # JSON has no NaN or infinity, which a diagnostic may be.
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._record.write(json.dumps(finite) + "\n")
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._event(step=step, summary={"value": values})
        if time.monotonic() - self._events_flushed > 10:
            self.flush()
        if self._wandb:
            with self._surviving_wandb():
                self._wandb.log(row)  # never with step=, which drops rows that come out of order

    def log_video(self, step: int, path: Path) -> None:
        if self._wandb:
            import wandb

            with self._surviving_wandb():
                video = wandb.Video(str(path), format="mp4")
                self._wandb.log({"global_step": step, "videos": video})

    def log_best_model(self, step: int, score: float | None) -> None:
        """As an artifact that holds all that `frugalrl.load` needs."""
        if self._wandb and (model := self._run_dir / folder.BEST_MODEL).exists():
            import wandb

            with self._surviving_wandb():
                notes = {"global_step": step, "best_eval_return": score}
                name = f"model-{files.safe_name(self._wandb.id)}"
                artifact = wandb.Artifact(name, type="model", metadata=notes)
                kept = code.of_model(self._run_dir, self._described, models.notes_of(model).code)
                for path in (model, self._run_dir / config.NAME, *_public(kept)):
                    artifact.add_file(str(path), name=path.relative_to(self._run_dir).as_posix())
                self._wandb.log_artifact(artifact, aliases=["best"])

    def flush(self) -> None:
        self._events.flush()
        self._events_flushed = time.monotonic()

    def close(self, exit_code: int, is_preempted: bool = False) -> None:
        for log in (self._record, self._events):
            with suppress(OSError):  # a full disk has been reported already
                log.close()
        if self._wandb:
            with self._surviving_wandb():
                if is_preempted:  # so that a wandb sweep queues the run again
                    self._wandb.mark_preempting()
                self._wandb.finish(exit_code)

    def _event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())

    @contextmanager
    def _surviving_wandb(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its service can fail in any way, and the run is worth more
            self._wandb = None
            warn(f"wandb failed, and only the run's folder gets the logs from here: {error!r}")
            with suppress(Exception):  # or else it tries again at exit, and prints a traceback
                sys.modules["wandb"].teardown()


def check_wandb_login() -> None:
    import wandb

    try:
        if not _wandb_is_offline():
            wandb.login(verify=False)
    except wandb.errors.Error as error:
        raise UsageError(
            f"--track: {error} (run `wandb login`, or set WANDB_MODE=offline to sync later)"
        ) from error


def _public(kept: code.Code) -> list[Path]:
    """A file that only its owner may read stays on the machine."""
    return [path for path in (kept.script, *kept.modules.values()) if not files.is_private(path)]


def _wandb_is_offline() -> bool:
    import wandb

    return wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
