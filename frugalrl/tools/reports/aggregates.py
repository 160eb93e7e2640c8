"""Statistics over tasks, after Agarwal et al. (2021), but with intervals that hold for few seeds.

`Scores` has an array for each task, with the seeds along its last axis. Each task has the same
weight, however many seeds it has.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from frugalrl.tools.reports import intervals

Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    value: Any
    low: Any  # this and the next are NaN where a task has one seed
    high: Any


def interquartile_mean(scores: Scores) -> Estimate:
    """The mean of all runs but the lowest quarter and the highest, rounded down to whole runs."""
    runs, weights = _pooled(scores)
    value = _trimmed_mean(runs, weights, cut=len(weights) // 4 / len(weights))
    unrounded = _trimmed_mean(runs, weights, cut=1 / 4)  # which more seeds would come to
    lower, upper = np.quantile(
        runs, [1 / 4, 3 / 4], axis=-1, weights=weights, method="inverted_cdf", keepdims=True
    )
    # Only scores between the quartiles move it, but a task's next seeds may fall there.
    margins = [upper - lower + task.std(axis=-1, keepdims=True) for task in scores]
    near = [task.clip(lower - m, upper + m) for task, m in zip(scores, margins, strict=True)]
    reach = 2 * _reach_of_mean(near)  # as half the runs count
    low, high = np.minimum(value, unrounded), np.maximum(value, unrounded)
    return Estimate(value, low - reach, high + reach)


def median(scores: Scores) -> Estimate:
    """Of the tasks' means. The ends are the medians of the ends of the tasks' own intervals."""
    means = np.array([task.mean(axis=-1) for task in scores])
    reaches = np.array([intervals.reach([task]) for task in scores])
    return Estimate(*np.median([means, means - reaches, means + reaches], axis=1))


def mean(scores: Scores) -> Estimate:
    value = np.mean([task.mean(axis=-1) for task in scores], axis=0)
    reach = _reach_of_mean(scores)
    return Estimate(value, value - reach, value + reach)


def optimality_gap(scores: Scores) -> Estimate:
    """How far runs fall short of 1, on average."""
    value = 1 - mean([np.minimum(task, 1) for task in scores]).value
    # A few seeds that are all a little above 1 do not show that the next will be.
    reach = _reach_of_mean([np.minimum(task, 2) for task in scores])
    return Estimate(value, np.maximum(value - reach, 0), value + reach)


def profile(scores: Scores, thresholds: np.ndarray) -> Estimate:
    """The share of runs above each threshold, along the first axis."""
    runs, weights = _pooled(scores)
    shares = np.array([(runs > threshold) @ weights for threshold in thresholds])
    return _of_share(shares, [task.shape[-1] for task in scores])


def probability_of_improvement(ours: Scores, theirs: Scores) -> Estimate:
    """That a run of the first method beats one of the second on the same task. A tie is half."""
    pairs = list(zip(ours, theirs, strict=True))
    signs = [np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) for x, y in pairs]
    chance = (np.mean(signs, axis=0) + 1) / 2
    # All pairs of runs tell at least as much as those that have no run in common.
    return _of_share(chance, [min(x.shape[-1], y.shape[-1]) for x, y in pairs])


def _of_share(share: Any, seeds: list[int]) -> Estimate:
    if min(seeds) < 2:
        return Estimate(share, share * np.nan, share * np.nan)
    return Estimate(share, *intervals.of_share(share, seeds))


def _reach_of_mean(scores: Scores) -> Any:
    return intervals.reach(scores) / len(scores)


def _trimmed_mean(runs: np.ndarray, weights: np.ndarray, cut: float) -> np.ndarray:
    order = runs.argsort(axis=-1)
    ends = weights[order].cumsum(axis=-1)  # of each run's stretch from 0 to 1
    inside = ends.clip(cut, 1 - cut) - (ends - weights[order]).clip(cut, 1 - cut)
    return np.sum(inside * np.take_along_axis(runs, order, axis=-1), axis=-1) / (1 - 2 * cut)


def _pooled(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """All runs along the last axis, and their weights."""
    seeds = np.array([task.shape[-1] for task in scores])
    return np.concatenate(scores, axis=-1), np.repeat(1 / seeds / len(seeds), seeds)
