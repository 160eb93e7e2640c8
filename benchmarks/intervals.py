"""How often the report's intervals hold the true value, on made-up scores.

python benchmarks/intervals.py
python benchmarks/intervals.py --rliable    # after `pip install rliable`
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from harness import make_parser

from frugalrl.report import stats

Draw = Callable[[np.random.Generator, int, int], np.ndarray]  # [tasks, trials, seeds]
FIVE, MANY = np.linspace(0.3, 1.1, 5), np.geomspace(0.02, 8, 26)
RIVAL = 0.9  # times the scores
SEEDS = (2, 3, 5, 10)


def normal(means: np.ndarray, spreads: np.ndarray | float) -> Draw:
    def draw(rng: np.random.Generator, trials: int, seeds: int) -> np.ndarray:
        return rng.normal(means, spreads, (seeds, trials, len(means))).T

    return draw


def with_failures(rng: np.random.Generator, trials: int, seeds: int) -> np.ndarray:
    scores = normal(FIVE / 0.8, FIVE / 8)(rng, trials, seeds)
    return scores * (rng.random(scores.shape) < 0.8)


FAMILIES = {
    "5 tasks": normal(FIVE, 0.15),
    "5 tasks, one 30 times as noisy": normal(FIVE + 0.1, np.array([0.01] * 4 + [0.3])),
    "2 tasks, one 5 times as noisy": normal(np.array([0.5, 0.6]), np.array([0.3, 0.06])),
    "26 tasks, from 0.02 to 8": normal(MANY, 0.3 * MANY),
    "7 tasks, 4 tied at the median": normal(np.repeat([0.0, 2.0], [4, 3]), 0.1),
    "Not normal: one seed in five learns nothing": with_failures,
}


def coverage(draw: Draw, seeds: int, trials: int) -> dict[str, float]:
    """For the profile, that of its worst threshold."""
    rng = np.random.default_rng(seeds)
    many, scores = draw(rng, 1, 200_000), list(draw(rng, trials, seeds))

    def held(estimate: stats.Estimate, truth: np.ndarray) -> float:
        is_held = (estimate.low <= truth) & (truth <= estimate.high)
        return float(is_held.mean(axis=-1).min())

    ends = [stats.interval(row.tolist()) for row in scores[0]]
    shares = {
        "One task's mean": np.mean(
            [low <= many[0].mean() <= high for low, high in filter(None, ends)]
        )
    }
    profile = partial(stats.profile, thresholds=np.linspace(0.1, 1.5, 15))
    for name, measure in (stats.MEASURES | {"Profile": profile}).items():
        shares[name] = held(measure(scores), measure(list(many)).value)

    rivals = list(RIVAL * draw(rng, trials, seeds))
    truth = (np.sign(many - RIVAL * draw(rng, 1, 200_000)).mean() + 1) / 2
    shares["Improvement"] = held(stats.probability_of_improvement(scores, rivals), truth)
    return shares


def right_verdicts(spreads: list[float], seeds: int, trials: int) -> float:
    """How often none of some settings with one mean is called worse."""
    rng, count = np.random.default_rng(seeds), 0
    for _ in range(trials):
        best, *others = sorted(rng.normal(0, spreads, (seeds, len(spreads))).T.tolist(), key=sum)[
            ::-1
        ]
        count += all(stats.verdict(other, best, len(spreads)) != "worse" for other in others)
    return count / trials


def print_coverage(trials: int) -> None:
    def row(*cells: object) -> None:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    def listed(shares: list[float]) -> str:
        return ", ".join(f"{100 * share:.0f}" for share in shares)

    print(f"Per cent, with {SEEDS} seeds.")
    for index, (name, draw) in enumerate(FAMILIES.items()):
        found = [coverage(draw, seeds, trials) for seeds in SEEDS]
        if not index:
            row("Scores", *found[0])
            print("|---" * (len(found[0]) + 1) + "|")
        row(name, *(listed([shares[column] for shares in found]) for column in found[0]))
    for spreads in ([1.0, 1.0], [1.0, 5.0], [1.0] * 8):
        shares = [right_verdicts(spreads, seeds, trials) for seeds in SEEDS]
        print(f"No equal setting is called worse, with spreads {spreads}: {listed(shares)}")


def compare_with_rliable() -> None:
    """Prints the differences in the values. Its intervals are a bootstrap's, and ours are not."""
    from rliable import library, metrics

    rng = np.random.default_rng(0)
    first, second = FAMILIES["5 tasks"](rng, 2, 7).swapaxes(0, 1)
    theirs = {
        "IQM": metrics.aggregate_iqm,
        "Median": metrics.aggregate_median,
        "Mean": metrics.aggregate_mean,
        "Optimality gap": metrics.aggregate_optimality_gap,
    }

    for name, measure in stats.MEASURES.items():
        print(name, measure(list(first)).value - theirs[name](first.T))
    chance = stats.probability_of_improvement(list(first), list(second)).value
    print("Improvement", chance - metrics.probability_of_improvement(first.T, second.T))
    thresholds = np.linspace(0, 1.5, 16)
    profile = library.create_performance_profile({"x": first.T}, thresholds)[0]["x"]
    print("Profile", np.abs(stats.profile(list(first), thresholds).value - profile).max())


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--trials", type=int, default=4_000)
    parser.add_argument("--rliable", action="store_true", help="compare with that package")
    options = parser.parse_args()
    compare_with_rliable() if options.rliable else print_coverage(options.trials)
