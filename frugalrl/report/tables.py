"""A report's tables, as CSV, LaTeX, Markdown and in the terminal. The user's text stays text."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import rich.box
import rich.table
from pylatexenc.latexencode import unicode_to_latex
from tabulate import tabulate

from frugalrl.args import as_one_word
from frugalrl.report.group import Task
from frugalrl.report.stats import (
    FAULTS,
    MEASURES,
    Comparison,
    Estimate,
    Method,
    Ranking,
    Standing,
    describe_faults,
    handicap,
)
from frugalrl.terminal import score_text

CsvRow = dict[str, Any]  # a row of a CSV file


class Table(NamedTuple):
    caption: str
    headings: list[str]
    rows: list[list[str]]
    names: int = 1  # how many of the first columns hold names, and not numbers


def as_csv(records: Sequence[CsvRow]) -> str:
    text = io.StringIO()
    rows = [[_csv_cell(value) for value in record.values()] for record in records]
    csv.writer(text).writerows([records[0], *rows])
    return text.getvalue()


def as_latex(table: Table) -> str:
    """A bare `tabular`, which needs no package."""

    def escaped(row: list[str]) -> list[str]:
        texts = list(map(_latex_text, row))
        numbers = [re.sub(r"(?<!\w)-(?=\d)", "$-$", text) for text in texts[table.names :]]
        return texts[: table.names] + numbers

    return f"% {_one_line(table.caption)}\n{_tabulated(table, 'latex_raw', escaped)}\n"


def as_markdown(table: Table) -> str:
    body = _tabulated(table, "pipe", lambda row: list(map(_markdown_text, row)))
    return f"{_markdown_text(table.caption)}\n\n{body}\n"


def _tabulated(table: Table, style: str, escaped: Callable[[list[str]], list[str]]) -> str:
    sides = ["left"] * table.names + ["right"] * (len(table.headings) - table.names)
    rows = list(map(escaped, table.rows))
    return tabulate(rows, escaped(table.headings), style, colalign=sides, disable_numparse=True)


def for_terminal(table: Table) -> rich.table.Table:
    shown = rich.table.Table(title=table.caption, box=rich.box.SIMPLE_HEAD)
    for heading in table.headings:
        shown.add_column(heading, overflow="fold")
    for row in table.rows:
        shown.add_row(*row)
    return shown


def _csv_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = as_one_word(value)
    # A spreadsheet would run it as a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _latex_text(text: str) -> str:
    escaped = unicode_to_latex(_one_line(text), unknown_char_warning=False)
    escaped = re.sub("-(?=-)", "-{}", escaped).replace("|", r"\textbar{}")  # or both become dashes
    return re.sub(r"^[\[*]", r"{\g<0>}", escaped)  # the \\ before would take it for an option


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", _one_line(text))


def _one_line(text: str) -> str:
    return " ".join(text.split())


# The rankings and the aggregates as rows

HEADINGS = ("Score", "Interval (95% if normal)", "Against the best", "Seeds")
Ranked = Sequence[tuple[Task, Ranking]]


def as_records(tasks: Ranked) -> list[CsvRow]:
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


def aggregate_records(comparison: Comparison) -> list[CsvRow]:
    records = []
    for method in comparison.methods + comparison.published:
        chance = comparison.chances.get(method.label, Estimate(*[math.nan] * 3))
        record: CsvRow = {"setting_label": method.label, "tasks": len(method.scores)}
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
        faults = describe_faults(method.faults, sum(map(len, method.scores)))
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
