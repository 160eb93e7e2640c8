"""Scores of settings, how sure they are, and whether they differ. The unit is the seed."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from frugalrl.tools.reports import intervals
from frugalrl.tools.reports.grouping import Setting, Task


class Standing(NamedTuple):
    setting: Setting
    scores: list[float]  # of the seeds that have one
    interval: tuple[float, float] | None
    verdict: str
    training_return: float | None


class Ranking(NamedTuple):
    basis: str  # what a seed's score is
    standings: list[Standing]  # best first


def rank(task: Task) -> Ranking:
    runs = [run for setting in task.settings for run in setting.runs]
    played = [run.returns for run in runs if run.returns is not None]
    if any(run.is_baseline for run in runs):  # it has no model to play, and all are scored alike
        played = []

    def last_returns(setting: Setting) -> list[float]:
        return [float(run.curve[-1, 2]) for run in setting.runs if len(run.curve)]

    def scores_of(setting: Setting) -> list[float]:
        fresh = [float(run.returns.mean()) for run in setting.runs if run.returns is not None]
        return fresh if played else last_returns(setting)

    scored = [(setting, scores_of(setting)) for setting in task.settings]
    scored.sort(key=lambda pair: -np.mean(pair[1]) if pair[1] else math.inf)
    rivals = sum(len(scores) > 1 for _, scores in scored)
    standings = [
        Standing(
            setting,
            scores,
            interval(scores),
            "best" if scores and not place else verdict(scores, scored[0][1], rivals),
            float(np.mean(last)) if (last := last_returns(setting)) else None,
        )
        for place, (setting, scores) in enumerate(scored)
    ]
    if played:
        return Ranking(f"mean return of the best model in {len(played[0]):,} episodes", standings)
    return Ranking(f"mean return of the {runs[0].window}", standings)


def interval(scores: list[float]) -> tuple[float, float] | None:
    """Student's t interval of the mean. Seeds that all agree do not show how others may differ."""
    if len(set(scores)) < 2:
        return None
    reach = intervals.reach([np.array(scores)])
    return float(np.mean(scores) - reach), float(np.mean(scores) + reach)


def verdict(scores: list[float], best: list[float], settings: int = 2) -> str:
    """Any of the settings could have come first by luck, so all their pairs share the risk."""
    if not scores:
        return "no score yet"
    if min(len(scores), len(best)) < 2:
        return "one seed cannot tell"
    ours, theirs = ((np.mean(x), np.std(x, ddof=1), len(x)) for x in (scores, best))
    chance = stats.ttest_ind_from_stats(*ours, *theirs, equal_var=False).pvalue  # NaN if all equal
    is_rare = chance * math.comb(settings, 2) < 1 - intervals.LEVEL
    # Welch's test alone errs too often where few seeds differ much in their spread.
    is_far = np.mean(best) - np.mean(scores) > intervals.reach([np.array(scores), np.array(best)])
    return "worse" if is_rare and is_far else "within the noise"
