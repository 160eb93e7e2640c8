"""A table as CSV, LaTeX, Markdown and for the terminal. In each, the user's text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import rich.box
import rich.table
from pylatexenc.latexencode import unicode_to_latex

from frugalrl.flags import as_one_word

Record = dict[str, Any]  # a row of a CSV file


class Table(NamedTuple):
    caption: str
    headings: list[str]
    rows: list[list[str]]
    names: int = 1  # how many of the first columns hold names, and not numbers


def as_csv(records: Sequence[Record]) -> str:
    text = io.StringIO()
    rows = [[_csv_cell(value) for value in record.values()] for record in records]
    csv.writer(text).writerows([records[0], *rows])
    return text.getvalue()


def as_latex(table: Table) -> str:
    """A bare `tabular`, which needs no package."""

    def line(cells: list[str]) -> str:
        names, numbers = cells[: table.names], cells[table.names :]
        with_minus = [re.sub(r"(?<!\w)-(?=\d)", "$-$", _latex_text(cell)) for cell in numbers]
        return " & ".join([*map(_latex_text, names), *with_minus]) + r" \\"

    columns = "l" * table.names + "r" * (len(table.headings) - table.names)
    lines = [
        f"% {_one_line(table.caption)}",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\hline", line(table.headings), r"\hline", *map(line, table.rows), r"\hline"),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def as_markdown(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(_markdown_text, cells))} |"

    rule = "|" + "---|" * table.names + "---:|" * (len(table.headings) - table.names)
    lines = [_markdown_text(table.caption), "", line(table.headings), rule, *map(line, table.rows)]
    return "\n".join(lines) + "\n"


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
