"""The README's film and learning curve, from a run on Pong.

python benchmarks/plot_pong.py runs/NAME docs/images
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
from dqn_learning import GAMES, curve
from film import film
from harness import read_rows

FILMED_STEPS = 300  # the game's last

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("images", type=Path)
    options = parser.parse_args()

    film(options.run, options.images / "pong.gif", colours=8, last_steps=FILMED_STEPS)

    games = read_rows(options.run, "charts/episodic_return")
    figure, panel = plt.subplots(figsize=(5.2, 2.6), layout="constrained")
    steps, scores = ([g[name] for g in games] for name in ("global_step", "charts/episodic_return"))
    panel.plot(steps, scores, ".", color="lightgrey", markersize=3, label="a game")
    panel.plot(*zip(*curve(options.run), strict=True), label=f"mean of the last {GAMES}")
    panel.set(xlabel="steps", ylabel="score on Pong")
    panel.xaxis.set_major_formatter("{x:,.0f}")
    panel.locator_params("x", nbins=5)
    panel.legend(frameon=False)
    figure.savefig(options.images / "pong.png", dpi=80)
