"""Intervals that hold with few seeds, where a bootstrap is too narrow.

benchmarks/intervals.py measures how often they do.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

LEVEL = 0.95


def reach(samples: Sequence[np.ndarray]) -> Any:
    """How far the sum or difference of their means may be from the truth, by Student's t.

    Each has its seeds along the last axis. NaN if one has a single seed.
    """
    if (fewest := min(sample.shape[-1] for sample in samples)) < 2:
        return np.full(samples[0].shape[:-1], np.nan)
    variances = [sample.var(axis=-1, ddof=1) / sample.shape[-1] for sample in samples]
    total = np.sum(variances, axis=0)
    shares = np.divide(variances, np.where(total > 0, total, 1))
    doubts = [share**2 / (s.shape[-1] - 1) for share, s in zip(shares, samples, strict=True)]
    welch = 1 / np.where(total > 0, np.sum(doubts, axis=0), 1)
    # Welch's degrees of freedom are too many whenever the noisiest sample happens to look calm.
    freedom = np.maximum(welch / 2, fewest - 1)
    return stats.t.ppf((1 + LEVEL) / 2, freedom) * np.sqrt(total)


def of_share(share: Any, seeds: Sequence[int]) -> tuple[Any, Any]:
    """Of a mean over tasks of a share of their seeds, after Clopper and Pearson."""
    trials = len(seeds) ** 2 / sum(1 / count for count in seeds)
    hits = np.clip(share, 0, 1) * trials
    low = stats.beta.ppf((1 - LEVEL) / 2, hits, trials - hits + 1)
    high = stats.beta.ppf((1 + LEVEL) / 2, hits + 1, trials - hits)
    return np.nan_to_num(low, nan=0), np.nan_to_num(high, nan=1)  # with no hits, and with all
