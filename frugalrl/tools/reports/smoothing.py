"""From the returns of episodes to a learning curve."""

import numpy as np

MOST_EPISODES = 100
# What a point of a curve is the mean of.
RECENT = f"training episodes in the last tenth of the steps, {MOST_EPISODES} at most"
CUSTOMARY = f"last {MOST_EPISODES} training episodes"


def smoothed(episodes: np.ndarray, window: str) -> np.ndarray:
    """`episodes` has rows of step, wall time and return, in the order of their steps.

    The window is measured in steps, as a short run's last 100 episodes reach back to its start.
    """
    steps, ends = episodes[:, 0], np.arange(len(episodes)) + 1
    starts = np.maximum(ends - MOST_EPISODES, 0)
    if window == RECENT and len(episodes):
        first_inside = np.searchsorted(steps, steps - steps[-1] / 10, side="right")
        starts = first_inside.clip(starts, ends - 1)
    sums = np.concatenate([[0], np.cumsum(episodes[:, 2])])
    return np.column_stack([episodes[:, :2], (sums[ends] - sums[starts]) / (ends - starts)])
