"""How soon SAC learns a pendulum under other gravity, anew and with --init-from one under 10.

    python benchmarks/transfer.py

The goal is a tenth below the fresh run's score, which is the mean of its last five evaluations.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import print_machine, read_rows, run_script

FLAGS = (
    "--env-id Pendulum-v1 --env-backend gymnasium --hidden-sizes 64 64 --batch-size 128 "
    "--learning-starts 1000 --total-timesteps 15000 --eval-episodes 30"
)
SCORE = "eval/episodic_return"


def scores(run_dir: Path, flags: str) -> dict[int, float]:
    run_script("sac", run_dir, f"{FLAGS} --eval-interval 500 {flags}")
    return {row["global_step"]: row[SCORE] for row in read_rows(run_dir, SCORE)}


def measure(seed: int, gravities: list[float], folder: Path) -> None:
    run_script("sac", source := folder / "source", f"{FLAGS} --seed {seed}")
    for gravity in gravities:
        flags = f"--env-kwargs g={gravity} --seed {seed}"
        fresh = scores(folder / f"fresh-{gravity}", flags)
        inherited = scores(folder / f"inherited-{gravity}", f"{flags} --init-from {source}")
        finals = [statistics.fmean(list(run.values())[-5:]) for run in (fresh, inherited)]
        goal = finals[0] - abs(finals[0]) / 10
        cells = [f"{gravity:g}", str(seed), f"{goal:.0f}"]
        for run in (fresh, inherited):
            cells.append(next((f"{step:,}" for step in run if run[step] >= goal), "never"))
        print("|", " | ".join([*cells, *(f"{final:.0f}" for final in finals)]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--gravities", type=float, nargs="+", default=[12, 15])
    options = parser.parse_args()
    print_machine()
    print("| Gravity | Seed | Goal | Steps anew | Inherited | Score anew | Inherited |")
    for chosen in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            measure(chosen, options.gravities, Path(scratch))
