"""Rows of metrics, written to metrics.jsonl, TensorBoard and, with --track, wandb."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from frugalrl import folder
from frugalrl.errors import UsageError
from frugalrl.flags import RunArgs


class Tracker:
    def __init__(self, run_dir: Path, args: RunArgs) -> None:
        self._wandb = _start_wandb(run_dir, args) if args.track else None
        self._script_name = folder.script_of(args).name
        self._record = (run_dir / "metrics.jsonl").open("a", encoding="utf-8", buffering=1)
        self._tensorboard = SummaryWriter(str(run_dir.resolve()), flush_secs=10)

    def log(self, step: int, wall_time: float, metrics: Mapping[str, float]) -> None:
        row = {"global_step": step, "wall_time": round(wall_time, 3), **metrics}
        self._record.write(json.dumps(row) + "\n")
        for name, value in metrics.items():
            self._tensorboard.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log(row)  # never with step=, which drops rows that come out of order

    def log_code(self, run_dir: Path) -> None:
        if self._wandb:
            self._wandb.log_code(
                str(run_dir), include_fn=lambda path: Path(path).name == self._script_name
            )

    def log_video(self, step: int, path: Path) -> None:
        if self._wandb:
            import wandb

            self._wandb.log({"global_step": step, "videos": wandb.Video(str(path), format="mp4")})

    def close(self, exit_code: int) -> None:
        self._record.close()
        self._tensorboard.close()
        if self._wandb:
            self._wandb.finish(exit_code)


def _start_wandb(run_dir: Path, args: RunArgs) -> Any:
    import wandb  # slow to import, so only when asked for

    try:
        run = wandb.init(
            project=args.wandb_project_name,
            entity=args.wandb_entity,
            name=run_dir.resolve().name,
            dir=run_dir,
            config={**vars(args), "exp_name": folder.experiment_name(args)},
            settings=wandb.Settings(console="off", quiet=True),  # it would capture the progress bar
        )
    except wandb.errors.Error as error:
        raise UsageError(
            f"--track: {error} (run `wandb login`, or set WANDB_MODE=offline to sync later)"
        ) from error
    run.define_metric("*", step_metric="global_step")
    return run
