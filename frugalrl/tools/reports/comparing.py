"""Follows each method through the tasks, and puts its scores on one scale."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from frugalrl.tools.reports import aggregates, published, references, score_files
from frugalrl.tools.reports.aggregates import Estimate
from frugalrl.tools.reports.grouping import Task
from frugalrl.tools.reports.ranking import Ranking, Standing, handicap
from frugalrl.tools.reports.reading import Record
from frugalrl.tools.reports.references import Scale

MEASURES = {
    "IQM": aggregates.interquartile_mean,
    "Median": aggregates.median,
    "Mean": aggregates.mean,
    "Optimality gap": aggregates.optimality_gap,
}
_OF_TASK_MEANS = ("Median", "Mean")  # the other measures need each run's score, which papers omit


class Method(NamedTuple):
    label: str
    runs: list[list[Record]]  # of each task
    scores: list[np.ndarray]  # of each task, normalised
    estimates: dict[str, Estimate]  # under the names of MEASURES
    faults: Counter[str]  # of its seeds


class Comparison(NamedTuple):
    tasks: list[Task]
    scales: list[Scale]
    methods: list[Method]
    best: Method  # by its IQM, among those that lost no seed
    chances: dict[str, Estimate]  # that the best improves on each of the others
    published: list[Method]  # with no runs, and one score for each task

    @property
    def fewest_seeds(self) -> int:
        return min(len(task) for method in self.methods for task in method.scores)


def compare(
    ranked: Sequence[tuple[Task, Ranking]], given: Mapping[str, Scale], papers: published.Scores
) -> tuple[Comparison | None, list[str]]:
    """None unless a method has scores on two tasks. The notes say what it leaves out."""
    found: dict[str, dict[int, Standing]] = defaultdict(dict)  # by method, and then by task
    for index, (task, ranking) in enumerate(ranked):
        standings = {standing.setting.method: standing for standing in ranking.standings}
        for setting in task.settings:  # in the order of the task's colours
            if standings[setting.method].scores:
                found[setting.method][index] = standings[setting.method]

    def having(indices: Sequence[int]) -> list[str]:
        return [label for label, own in found.items() if own.keys() >= set(indices)]

    if not (candidates := [list(own) for own in found.values() if len(own) > 1]):
        unused = ["--reference-scores"] * bool(given) + ["--published"] * bool(papers)
        return None, [
            f"{flag} is not used, as no setting has scores on two tasks." for flag in unused
        ]
    chosen = max(candidates, key=lambda indices: len(having(indices)) * len(indices))
    tasks, labels = [ranked[index][0] for index in chosen], having(chosen)
    scales = [_scale(*ranked[index], given) for index in chosen]
    methods = [_method(label, [found[label][i] for i in chosen], scales) for label in labels]
    best = min(methods, key=lambda m: (handicap(m.faults), -m.estimates["IQM"].value))
    chances = {
        other.label: aggregates.probability_of_improvement(best.scores, other.scores)
        for other in methods
        if other is not best
    }

    from_papers, notes = _published(papers, tasks, scales)
    left_out = [task.name for index, (task, _) in enumerate(ranked) if index not in chosen]
    if left_out := left_out + [label for label in found if label not in labels]:
        notes.append(
            f"The aggregates need each setting on each task, and leave out: {'; '.join(left_out)}"
        )
    unscaled = [t.env_id for t, s in zip(tasks, scales, strict=True) if s.source == references.SEEN]
    if (unscaled and len(unscaled) < len(tasks)) or (given and unscaled):
        notes.append(f"There are no reference scores for {', '.join(unscaled)}.")
    for method in methods:
        if len({runs[0].code[""] for runs in method.runs}) > 1:
            notes.append(f"The script of {method.label} is not the same on all tasks.")
    return Comparison(tasks, scales, methods, best, chances, from_papers), notes


def _scale(task: Task, ranking: Ranking, given: Mapping[str, Scale]) -> Scale:
    if known := references.find(task.env_id, given):
        return known
    low = ranking.lowest
    assert low is not None
    high = max(score for standing in ranking.standings for score in standing.scores)
    return Scale(low, high if high > low else low + 1, references.SEEN)


def _method(label: str, standings: list[Standing], scales: list[Scale]) -> Method:
    pairs = zip(standings, scales, strict=True)
    scores = [scale.apply(np.array(standing.scores)) for standing, scale in pairs]
    estimates = {name: measure(scores) for name, measure in MEASURES.items()}
    faults = sum((standing.faults for standing in standings), Counter[str]())
    runs = [standing.setting.runs for standing in standings]
    return Method(label, runs, scores, estimates, faults)


def _published(
    papers: published.Scores, tasks: list[Task], scales: list[Scale]
) -> tuple[list[Method], list[str]]:
    """The methods that have a score on each task, and a note for each other one."""
    methods, notes = [], []
    for name, by_task in papers.items():
        returns = [score_files.look_up(task.env_id, by_task) for task in tasks]
        if lacking := [t.env_id for t, found in zip(tasks, returns, strict=True) if found is None]:
            notes.append(f"Left out the published {name}: it has no score for {', '.join(lacking)}")
            continue
        scores = [scale.apply(np.array([r])) for r, scale in zip(returns, scales, strict=True)]
        estimates = dict.fromkeys(MEASURES, Estimate(np.nan, np.nan, np.nan))
        estimates |= {m: MEASURES[m](scores) for m in _OF_TASK_MEANS}
        methods.append(Method(f"{name} (published)", [], scores, estimates, Counter()))
    return methods, notes
