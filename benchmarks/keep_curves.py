"""Keeps the learning curves of runs in the package, and draws all that are kept.

python benchmarks/keep_curves.py sweeps/ppo --commit abc1234

The runs of a script on a task replace what was kept for them. The image is that of
docs/results.md, and `report.py --with-ours` reads the same curves.
"""

import json
import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from harness import ROOT, make_parser
from matplotlib.ticker import EngFormatter

from frugalrl import files
from frugalrl.report.group import Setting, Task, by_task
from frugalrl.report.read import CUSTOMARY, OUR_CURVES, read_all, read_our_curves

POINTS, COLUMNS = 60, 3


def thinned(curve: np.ndarray) -> list[list[float]]:
    """Evenly spaced in steps, and with the last episode."""
    steps = np.linspace(curve[0, 0], curve[-1, 0], POINTS)
    rows = np.unique(np.searchsorted(curve[:, 0], steps, side="right") - 1)
    points = curve[rows].tolist()
    return [[int(step), round(seconds), round(mean, 1)] for step, seconds, mean in points]


def keep(task: Task, commit: str) -> None:
    by_name: dict[str, Setting] = {}
    for setting in task.settings:
        config = setting.runs[0].config
        name = " ".join(filter(None, [Path(config["script"]).stem, config["settings"]["preset"]]))
        if by_name.setdefault(name, setting) is not setting:
            raise SystemExit(f"{name} has several settings on {task.env_id}, and needs one recipe")
    for name, setting in by_name.items():
        seeds = {run.config["settings"]["seed"]: thinned(run.curve) for run in setting.runs}
        kept = {"name": name, "env_id": task.env_id, "commit": commit, "seeds": seeds}
        path = OUR_CURVES / f"{files.safe_name(f'{name}-{task.env_id}')}.json"
        path.write_text(json.dumps(kept, separators=(",", ":")) + "\n")
        scores = [points[-1][2] for points in seeds.values()]
        print(name, task.env_id, dict(zip(seeds, scores, strict=True)), f"{np.mean(scores):,.0f}")


def split_by_length(task: Task) -> list[Task]:
    """Short runs get a panel of their own, as they would hardly show beside long ones."""
    longest = max(setting.runs[0].steps for setting in task.settings)
    short = [setting for setting in task.settings if setting.runs[0].steps < longest / 4]
    long = [setting for setting in task.settings if setting not in short]
    return [task._replace(settings=settings) for settings in (long, short) if settings]


def draw(target: Path) -> None:
    tasks, _ = by_task(read_our_curves())
    tasks = [part for task in tasks for part in split_by_length(task)]
    rows = math.ceil(len(tasks) / COLUMNS)
    figure, panels = plt.subplots(rows, COLUMNS, figsize=(12, 3 * rows), layout="constrained")
    colours: dict[str, str] = defaultdict(lambda: f"C{len(colours)}")
    for panel, task in zip(panels.flat, tasks, strict=False):
        for setting in task.settings:
            name = setting.runs[0].config["script"].removeprefix("FrugalRL ")
            for run in setting.runs:
                label = name if run is setting.runs[0] else None
                panel.plot(run.curve[:, 0], run.curve[:, 2], colours[name], lw=1, label=label)
        panel.set(title=task.env_id, xlabel="steps", ylabel="return")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.legend(frameon=False)
    for panel in panels.flat[len(tasks) :]:
        panel.remove()
    figure.savefig(target, dpi=80)


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="runs, or folders that hold runs")
    parser.add_argument("--commit", required=True, help="of the code that trained them")
    options = parser.parse_args()
    runs, problems, _ = read_all(options.folders)
    problems += [f"{run.path} is {run.state}" for run in runs if run.state in ("failed", "missing")]
    if problems:
        raise SystemExit("\n".join(problems))
    runs = [replace(run, window=CUSTOMARY) for run in runs]  # as a report takes them
    for task in by_task(runs)[0]:
        keep(task, options.commit)
    draw(ROOT / "docs/images/results.png")
