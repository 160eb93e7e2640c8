"""How often the report's intervals hold the true value, on made-up scores.

python benchmarks/intervals.py
python benchmarks/intervals.py --rliable    # after `pip install rliable`
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np

from frugalrl.tools.reports import aggregates, comparing, ranking

TASKS = 5
MEANS = np.linspace(0.3, 1.1, TASKS)[:, None]
Draw = Callable[[np.random.Generator, int], np.ndarray]  # [tasks, seeds], with the means above


def normal(rng: np.random.Generator, seeds: int) -> np.ndarray:
    return MEANS + 0.15 * rng.normal(size=(TASKS, seeds))


def with_failures(rng: np.random.Generator, seeds: int) -> np.ndarray:
    """One seed in five learns nothing."""
    return MEANS / 0.8 * rng.normal(1, 0.1, (TASKS, seeds)) * (rng.random((TASKS, seeds)) < 0.8)


def coverage(draw: Draw, seeds: int, trials: int) -> list[float]:
    rng, measures = np.random.default_rng(seeds), comparing.MEASURES.values()
    truths = [measure(list(draw(rng, 200_000))) for measure in measures]
    hits = []
    for _ in range(trials):
        scores = list(draw(rng, seeds))
        intervals = [aggregates.estimate(measure, scores, 1_000)[1:] for measure in measures]
        pairs = [(MEANS[0, 0], ranking.interval(scores[0].tolist()))]
        pairs += zip(truths, intervals, strict=True)
        hits.append([bool(ends and ends[0] <= truth <= ends[1]) for truth, ends in pairs])
    return np.mean(hits, axis=0).tolist()


def print_coverage(trials: int) -> None:
    print(f"| Scores | Seeds | One task's mean | {' | '.join(comparing.MEASURES)} |")
    print("|---" * 7 + "|")
    for name, draw in {"Normal": normal, "One seed in five fails": with_failures}.items():
        for seeds in (3, 5, 10):
            shares = " | ".join(f"{share:.0%}" for share in coverage(draw, seeds, trials))
            print(f"| {name} | {seeds} | {shares} |", flush=True)


def compare_with_rliable() -> None:
    from rliable import library, metrics

    rng = np.random.default_rng(0)
    first, second = normal(rng, 7), normal(rng, 7) - 0.1
    theirs = {
        "IQM": metrics.aggregate_iqm,
        "Median": metrics.aggregate_median,
        "Mean": metrics.aggregate_mean,
        "Optimality gap": metrics.aggregate_optimality_gap,
    }

    def show(name: str, ours: aggregates.Estimate, result: tuple[dict, dict]) -> None:
        values, ends = result[0]["x"], result[1]["x"]
        gaps = np.abs(ours.value - values).max(), np.abs(np.ravel(ours[1:]) - ends.ravel()).max()
        print(f"| {name} | {gaps[0]:.1e} | {gaps[1]:.4f} | {np.max(ours.high - ours.low):.3f} |")

    print(
        "| Measure | Gap in the value | Gap in the interval's ends | Its width |\n|---|---|---|---|"
    )
    for name, measure in comparing.MEASURES.items():
        result = library.get_interval_estimates({"x": first.T}, theirs[name], reps=10_000)
        show(name, aggregates.estimate(measure, list(first)), result)
    ours = aggregates.estimate(aggregates.probability_of_improvement, [*first, *second], 2_000)
    both = {"x": (first.T, second.T)}
    result = library.get_interval_estimates(both, metrics.probability_of_improvement, reps=2_000)
    show("Probability of improvement", ours, result)
    thresholds = np.linspace(0, 1.5, 16)
    ours = aggregates.estimate(partial(aggregates.profile, thresholds=thresholds), list(first))
    show("Profile", ours, library.create_performance_profile({"x": first.T}, thresholds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000)
    parser.add_argument("--rliable", action="store_true", help="compare with that package")
    options = parser.parse_args()
    compare_with_rliable() if options.rliable else print_coverage(options.trials)
