"""The ranking as rows: for results.csv, for the page and for the terminal."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from frugalrl.flags import as_one_word
from frugalrl.tools.reports.grouping import Task
from frugalrl.tools.reports.ranking import Ranking, Standing

HEADINGS = ("Score", "95% interval", "Against the best", "Seeds")


def as_csv(tasks: Sequence[tuple[Task, Ranking]]) -> bytes:
    columns = list(dict.fromkeys(column for task, _ in tasks for column in task.columns))
    rows = [
        {"env_id": task.env_id, "rank": place if standing.scores else None}
        | {name: (task.common | standing.setting.values).get(name) for name in columns}
        | measures(standing)
        | {"score_is": ranking.basis}
        for task, ranking in tasks
        for place, standing in enumerate(ranking.standings, 1)
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows([rows[0], *([_cell(value) for value in row.values()] for row in rows)])
    return text.getvalue().encode(errors="replace")


def measures(standing: Standing) -> dict[str, Any]:
    runs, (low, high) = standing.setting.runs, standing.interval or (None, None)
    return {
        "score": float(np.mean(standing.scores)) if standing.scores else None,
        "score_low": low,
        "score_high": high,
        "against_best": standing.verdict,
        "seeds": len(runs),
        "seeds_scored": len(standing.scores),
        "seeds_finished": sum(run.state == "finished" for run in runs),
        "training_return": standing.training_return,
        "steps": float(np.mean([run.steps for run in runs])),
        "seconds": float(np.mean([sum(run.seconds.values()) for run in runs])),
        "steps_per_second": float(np.mean([run.speed for run in runs])),
    }


def cells(standing: Standing) -> list[str]:
    """Under HEADINGS."""
    row = measures(standing)
    unfinished, unscored = (row["seeds"] - row[n] for n in ("seeds_finished", "seeds_scored"))
    notes = [f"{n} {what}" for n, what in ((unfinished, "unfinished"), (unscored, "unscored")) if n]
    interval = " to ".join(map(number, standing.interval or [None]))
    return [
        number(row["score"]),
        interval,
        standing.verdict,
        ", ".join([str(row["seeds"]), *notes]),
    ]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if abs(value) >= 1000 else 1}f}" if abs(value) >= 10 else f"{value:.3g}"


def for_terminal(task: Task, ranking: Ranking) -> Table:
    table = Table(title=f"{task.env_id}: {ranking.basis}", box=box.SIMPLE_HEAD)
    for heading in (task.label_title or "Setting", *HEADINGS):
        table.add_column(heading, overflow="fold")
    for standing in ranking.standings:
        table.add_row(standing.setting.label, *cells(standing))
    return table


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = as_one_word(value)
    # A spreadsheet would run it as a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
