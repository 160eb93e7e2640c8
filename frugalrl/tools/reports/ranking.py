"""Scores of settings, how sure they are, and whether they differ. The unit is the seed."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from frugalrl.tools.reports import intervals
from frugalrl.tools.reports.grouping import Setting, Task
from frugalrl.tools.reports.reading import Record

FAULTS = ("crashed", "missing", "unscored", "unfinished")  # of a seed, from the gravest down


class Standing(NamedTuple):
    setting: Setting
    scores: list[float]  # one for each seed, or none at all
    scored: int  # how many of them are the seeds' own
    faults: Counter[str]  # of its seeds
    training_return: float | None
    interval: tuple[float, float] | None = None
    verdict: str = ""


class Ranking(NamedTuple):
    basis: str  # what a seed's score is
    standings: list[Standing]  # best first
    lowest: float | None  # of all scores and curves. A seed with no score of its own gets this


def rank(task: Task) -> Ranking:
    """No setting gains by a seed that it lost, and those that lost none come first."""
    runs = [run for setting in task.settings for run in setting.runs]
    played = {run: run.returns for run in runs if run.returns is not None}
    if played and not any(run.is_baseline for run in runs):  # all are scored alike
        episodes = len(next(iter(played.values())))
        basis = f"mean return of the best model in {episodes:,} episodes"
        scores = {run: float(returns.mean()) for run, returns in played.items()}
    else:
        basis = f"mean return of the {runs[0].window}"
        scores = {run: float(run.curve[-1, 2]) for run in runs if len(run.curve)}
    scores = {run: score for run, score in scores.items() if math.isfinite(score)}
    lows = [float(run.curve[:, 2].min()) for run in runs if len(run.curve)]
    lowest = min([*scores.values(), *lows], default=None)

    standings = sorted((_standing(s, scores, lowest) for s in task.settings), key=_order)
    rivals = sum(len(standing.scores) > 1 and not standing.faults for standing in standings)
    best = standings[0]
    return Ranking(basis, [_judged(standing, best, rivals) for standing in standings], lowest)


def about(faults: Counter[str], seeds: int) -> str:
    """Such as: 3 of 5 seeds crashed, 1 unfinished."""
    texts = [f"{faults[fault]} {fault}" for fault in FAULTS if faults[fault]]
    return ", ".join(texts).replace(" ", f" of {seeds} seed{'s' * (seeds > 1)} ", 1)


def handicap(faults: Counter[str]) -> tuple[bool, bool]:
    """What counts before any score does."""
    return faults.total() > faults["unfinished"], bool(faults)


def _standing(setting: Setting, scores: Mapping[Record, float], lowest: float | None) -> Standing:
    faults = Counter(filter(None, (_fault(run, run in scores) for run in setting.runs)))
    # A crashed seed's best model may be good, but the setting did not bring it to the end.
    own = [scores[run] for run in setting.runs if run in scores and run.state != "failed"]
    lost = len(setting.runs) - len(own)
    counted = own + [lowest] * lost if lowest is not None and (own or faults["crashed"]) else []
    last = [run.curve[-1, 2] for run in setting.runs if len(run.curve)]
    return Standing(setting, counted, len(own), faults, float(np.mean(last)) if last else None)


def _fault(run: Record, has_score: bool) -> str | None:
    if run.state == "failed":
        return "crashed"
    if run.state == "missing":
        return "missing"
    if not has_score:
        return "unscored"
    return None if run.state == "finished" else "unfinished"


def _order(standing: Standing) -> tuple[Any, ...]:
    if not standing.scores:
        return (1,)
    return (0, handicap(standing.faults), -np.mean(standing.scores))


def _judged(standing: Standing, best: Standing, rivals: int) -> Standing:
    if not standing.scores and standing.faults.keys() == {"unscored"}:
        text = "no score yet"
    elif standing.faults:
        text = about(standing.faults, len(standing.setting.runs))
    else:
        text = "best" if standing is best else verdict(standing.scores, best.scores, rivals)
    ends = interval(standing.scores) if standing.scored == len(standing.scores) else None
    return standing._replace(interval=ends, verdict=text)


def interval(scores: list[float]) -> tuple[float, float] | None:
    """Student's t interval of the mean. Seeds that all agree do not show how others may differ."""
    if len(set(scores)) < 2:
        return None
    reach = intervals.reach([np.array(scores)])
    return float(np.mean(scores) - reach), float(np.mean(scores) + reach)


def verdict(scores: list[float], best: list[float], settings: int = 2) -> str:
    """Any of the settings could have come first by luck, so all their pairs share the risk."""
    if min(len(scores), len(best)) < 2:
        return "one seed cannot tell"
    ours, theirs = ((np.mean(x), np.std(x, ddof=1), len(x)) for x in (scores, best))
    chance = stats.ttest_ind_from_stats(*ours, *theirs, equal_var=False).pvalue  # NaN if all equal
    is_rare = chance * math.comb(settings, 2) < 1 - intervals.LEVEL
    # Welch's test alone errs too often where few seeds differ much in their spread.
    is_far = np.mean(best) - np.mean(scores) > intervals.reach([np.array(scores), np.array(best)])
    return "worse" if is_rare and is_far else "within the noise"
