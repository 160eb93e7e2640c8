"""A paper's table of scores, with a row for each task and a column for each method."""

from pathlib import Path

from frugalrl.tools.reports import score_files

Scores = dict[str, dict[str, float]]  # by method, and then by the task's key
MAX_METHODS = 50  # each is a row of a figure
_BLANKS = ("", "na", "nan")  # as keys, so dashes and N/A too


def read(path: Path) -> Scores:
    return score_files.read(path, "--published", "env_id,METHOD", _scores)


def _scores(sheet: score_files.Sheet) -> Scores:
    task_column = sheet.column("env_id", score_files.TASK_HEADINGS)
    rows = list(sheet.rows())
    methods = {
        column: name
        for column, name in enumerate(sheet.headings)
        if name and column != task_column and not _is_remarks([row[2][column] for row in rows])
    }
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
    keys = [key for key in map(score_files.key, cells) if key not in _BLANKS]
    return bool(keys) and not any(key[0].isdecimal() for key in keys)
