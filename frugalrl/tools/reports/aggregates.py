"""Statistics over tasks, after Agarwal et al. (2021).

`Scores` has an array for each task, with the seeds along its last axis. Each task has the same
weight, however many seeds it has.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

Scores = Sequence[np.ndarray]
LEVEL = 0.95  # of the resamples. Few seeds cover less: see benchmarks/intervals.py


class Estimate(NamedTuple):
    value: Any
    low: Any  # this and the next are NaN where a task has one seed
    high: Any


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of all runs but the lowest quarter and the highest, rounded down to whole runs."""
    runs, weights = _pooled(scores)
    order = runs.argsort(axis=-1)
    cut = len(weights) // 4 / len(weights)
    ends = weights[order].cumsum(axis=-1)  # of each run's stretch from 0 to 1
    inside = ends.clip(cut, 1 - cut) - (ends - weights[order]).clip(cut, 1 - cut)
    return np.sum(inside * np.take_along_axis(runs, order, axis=-1), axis=-1) / (1 - 2 * cut)


def median(scores: Scores) -> np.ndarray:
    return np.median([task.mean(axis=-1) for task in scores], axis=0)


def mean(scores: Scores) -> np.ndarray:
    return np.mean([task.mean(axis=-1) for task in scores], axis=0)


def optimality_gap(scores: Scores) -> np.ndarray:
    """How far runs fall short of 1, on average."""
    return 1 - mean([np.minimum(task, 1) for task in scores])


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs above each threshold, along the first axis."""
    runs, weights = _pooled(scores)
    return np.array([(runs > threshold) @ weights for threshold in thresholds])


def probability_of_improvement(both: Scores) -> np.ndarray:
    """That a run of the first method beats one of the second, whose tasks follow. A tie is half."""
    ours, theirs = both[: len(both) // 2], both[len(both) // 2 :]
    wins = [
        (np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) + 1) / 2
        for x, y in zip(ours, theirs, strict=True)
    ]
    return np.mean(wins, axis=0)


def estimate(
    statistic: Callable[[Scores], np.ndarray], scores: Scores, resamples: int = 10_000
) -> Estimate:
    """With a stratified percentile bootstrap: each task's seeds are drawn again on their own."""
    value = statistic(scores)
    if min(task.shape[-1] for task in scores) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    result = stats.bootstrap(
        scores,
        lambda *drawn, axis: statistic(drawn),
        n_resamples=resamples,
        batch=500,
        axis=-1,
        confidence_level=LEVEL,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value, *result.confidence_interval)


def _pooled(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """All runs along the last axis, and their weights."""
    seeds = np.array([task.shape[-1] for task in scores])
    return np.concatenate(scores, axis=-1), np.repeat(1 / seeds / len(seeds), seeds)
