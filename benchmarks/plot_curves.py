"""The docs' learning curves, from the runs of continuous_learning.py.

python benchmarks/plot_curves.py runs/benchmarks docs/images
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from harness import read_rows

RETURN = "charts/episodic_return"
OFF_POLICY = ("ddpg", "td3", "sac")
FIGURES = {  # scripts, and for each task the episodes in a mean
    "ddpg": (OFF_POLICY, {"Pendulum": 5, "HalfCheetah": 20}),
    "early-cheetah": (("td3", "sac"), {"HalfCheetah": 20}),
}


def plot(runs: Path, scripts: tuple[str, ...], tasks: dict[str, int], target: Path) -> None:
    size = min(5 * len(tasks), 10), 3
    figure, panels = plt.subplots(1, len(tasks), figsize=size, layout="constrained", squeeze=False)
    for panel, (task, window) in zip(panels[0], tasks.items(), strict=True):
        for colour, script in enumerate(scripts):
            for number, run in enumerate(sorted(runs.glob(f"{script}-{task}-*"))):
                rows = read_rows(run, RETURN)
                means = np.convolve(
                    [row[RETURN] for row in rows], np.ones(window) / window, "valid"
                )
                steps = [row["global_step"] / 1000 for row in rows[window - 1 :]]
                label = None if number else script.upper()
                panel.plot(steps, means, color=f"C{colour}", linewidth=1, label=label)
        panel.set(title=task, xlabel="thousand steps", ylabel=f"return, last {window} episodes")
        panel.legend()
    figure.savefig(target, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("images", type=Path)
    options = parser.parse_args()
    options.images.mkdir(exist_ok=True)
    for name, (scripts, tasks) in FIGURES.items():
        plot(options.runs, scripts, tasks, options.images / f"{name}.png")
