"""The rankings and the aggregates as rows, for the files, the page and the terminal."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from frugalrl.logs.numbers import score_text
from frugalrl.tools.reports.aggregates import Estimate
from frugalrl.tools.reports.comparing import MEASURES, Comparison, Method
from frugalrl.tools.reports.formats import Record, Table
from frugalrl.tools.reports.grouping import Task
from frugalrl.tools.reports.ranking import FAULTS, Ranking, Standing, about, handicap

HEADINGS = ("Score", "Interval (95% if normal)", "Against the best", "Seeds")
Ranked = Sequence[tuple[Task, Ranking]]


def as_records(tasks: Ranked) -> list[Record]:
    columns = list(dict.fromkeys(column for task, _ in tasks for column in task.columns))
    return [
        {"env_id": task.env_id, "rank": place if standing.scores else None}
        | {name: (task.common | standing.setting.values).get(name) for name in columns}
        | measures(standing)
        | {"score_is": ranking.basis, "setting_label": standing.setting.label}
        for task, ranking in tasks
        for place, standing in enumerate(ranking.standings, 1)
    ]


def of_task(task: Task, ranking: Ranking) -> Table:
    rows = [[standing.setting.label, *cells(standing)] for standing in ranking.standings]
    caption = f"{task.name}: {ranking.basis}.{about_lost_seeds(ranking.standings)}"
    return Table(caption, [task.label_title or "Setting", *HEADINGS], rows)


def for_paper(tasks: Ranked) -> Table:
    bases = ", or the ".join(dict.fromkeys(ranking.basis for _, ranking in tasks))
    titles = {task.label_title for task, _ in tasks}
    title = titles.pop() if len(titles) == 1 else ""
    rows = [
        [task.name, standing.setting.label if title else standing.setting.method, *cells(standing)]
        for task, ranking in tasks
        for standing in ranking.standings
    ]
    caption = f"A seed's score is the {bases}. Intervals are Student's t over seeds."
    caption += about_lost_seeds(s for _, ranking in tasks for s in ranking.standings)
    return Table(caption, ["Task", title or "Setting", *HEADINGS], rows, names=2)


def aggregate_records(comparison: Comparison) -> list[Record]:
    records = []
    for method in comparison.methods + comparison.published:
        chance = comparison.chances.get(method.label, Estimate(*[math.nan] * 3))
        record: Record = {"setting_label": method.label, "tasks": len(method.scores)}
        record["runs"] = sum(map(len, method.scores)) if method.runs else None
        for name, estimate in (method.estimates | {"best is better": chance}).items():
            column = name.lower().replace(" ", "_")
            for suffix, value in zip(["", "_low", "_high"], estimate, strict=True):
                record[column + suffix] = None if math.isnan(value) else float(value)
        record |= {
            f"runs_{fault}": method.faults[fault] if method.runs else None for fault in FAULTS
        }
        records.append(record)
    return records


def of_aggregates(comparison: Comparison) -> Table:
    def cell(estimate: Estimate) -> str:
        value, low, high = estimate
        if math.isnan(value):
            return "-"
        return number(value) + f" ({number(low)} to {number(high)})" * (not math.isnan(low))

    def name(method: Method) -> str:
        faults = about(method.faults, sum(map(len, method.scores)))
        return f"{method.label} ({faults})" if faults else method.label

    methods = comparison.methods + comparison.published
    rows = [[name(method), *map(cell, method.estimates.values())] for method in methods]
    caption = f"Normalised scores over {len(comparison.tasks)} tasks. {about_intervals(comparison)}"
    caption += about_lost_seeds(methods)
    return Table(caption, ["Setting", *MEASURES], rows)


def about_intervals(comparison: Comparison) -> str:
    if comparison.fewest_seeds < 2:
        return "A setting that has one seed on a task gets no intervals."
    return (
        "Intervals are at 95% for normal scores, by Student's t over each task's seeds. The "
        "median's range joins the medians of the ends of the tasks' own intervals."
    )


def measures(standing: Standing) -> dict[str, Any]:
    runs, (low, high) = standing.setting.runs, standing.interval or (None, None)
    timed = standing.setting.timed_runs
    return {
        "score": float(np.mean(standing.scores)) if standing.scores else None,
        "score_low": low,
        "score_high": high,
        "against_best": standing.verdict,
        "seeds": len(runs),
        "seeds_scored": standing.scored,
        "seeds_finished": sum(run.state == "finished" for run in runs),
        "seeds_crashed": standing.faults["crashed"],
        "training_return": standing.training_return,
        "steps": float(np.mean([run.steps for run in runs])),
        "seconds": float(np.mean([sum(run.seconds.values()) for run in timed])),
        "steps_per_second": float(np.mean([run.speed for run in timed])),
    }


def cells(standing: Standing) -> list[str]:
    """Under HEADINGS."""
    score = float(np.mean(standing.scores)) if standing.scores else None
    interval = " to ".join(map(number, standing.interval or [None]))
    return [number(score), interval, standing.verdict, str(len(standing.setting.runs))]


def about_lost_seeds(standings: Iterable[Standing | Method]) -> str:
    """A sentence for a caption, with a space before it, if any were lost."""
    if not any(handicap(standing.faults)[0] for standing in standings):
        return ""
    return " A crashed, missing or unscored seed counts as the lowest return on its task."


def number(value: float | None) -> str:
    return "-" if value is None else score_text(value)
