"""A paper's table of scores, with a row for each task and a column for each method."""

import re
from pathlib import Path

from frugalrl.errors import warn
from frugalrl.tools.reports import score_files

Scores = dict[str, dict[str, float]]  # by method, and then by the task's key
MAX_METHODS = 50  # each is a row of a figure
_BLANKS = ("", "na", "nan")  # as keys, so dashes and N/A too
# Headings of numbers that are no scores, in lower case and with spaces between their words.
_NO_METHOD = re.compile(
    r"((n|num|no|number of|total|training|env|environment|publication) ?)?"
    r"(year|date|seed|run|trial|episode|(time ?)?step|frame|budget|citation|action)s?( .)?"
    r"|n|no|id|index|rank|page|version|unnamed \d+"
    r"|(.* )?(std|stdev|std dev|stderr|sd|se|sem|ci|ci ?95|deviation|error|variance)"
)


def read(path: Path) -> Scores:
    return score_files.read(path, "--published", "env_id,METHOD", _scores)


def _scores(sheet: score_files.Sheet) -> Scores:
    task_column = sheet.column("env_id", score_files.TASK_HEADINGS)
    rows = list(sheet.rows())
    methods = {}
    for column, name in enumerate(sheet.headings):
        cells = [row[2][column] for row in rows if score_files.key(row[2][column]) not in _BLANKS]
        if column == task_column or not name or name.startswith("#") or _is_remarks(cells):
            continue
        if _NO_METHOD.fullmatch(" ".join(re.findall(r"[^\W_]+", name.casefold()))):
            warn(f"--published: the column {name} is not taken as a method.")
        elif doubt := _other_than_scores(cells):
            raise ValueError(
                f"does the column {name} hold {doubt}? If so, call it #{name}. If it holds "
                f"scores, write {cells[0]} as {cells[0]}.0"
            )
        else:
            methods[column] = name
    if not 1 <= len(methods) <= MAX_METHODS:
        raise ValueError(f"it has {len(methods)} methods, and needs from 1 to {MAX_METHODS}")
    names = list(methods.values())
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"it has two columns {twice[0]}")

    scores: Scores = {name: {} for name in names}
    for line, task, cells in rows:
        for column, method in methods.items():
            if score_files.key(cells[column]) in _BLANKS:
                continue
            score = sheet.number(cells[column], line)
            if scores[method].setdefault(score_files.key(task), score) != score:
                raise ValueError(f"line {line} has {task} again, with other scores")
    return scores


def _is_remarks(cells: list[str]) -> bool:
    """It has words, and no cell that starts as a number does."""
    return bool(cells) and not any(score_files.key(cell)[0].isdecimal() for cell in cells)


def _other_than_scores(cells: list[str]) -> str | None:
    """What else these may be, whatever the language of their heading."""
    if not cells or not all(cell.isdecimal() for cell in cells):
        return None
    numbers = list(map(int, cells))
    if all(1980 <= number <= 2050 for number in numbers):
        return "years"
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return "the numbers of the rows"
    if len(numbers) > 2 and len(set(numbers)) == 1 and numbers[0]:
        return "a setting, such as a count of seeds"
    return None
