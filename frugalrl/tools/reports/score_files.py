"""Reads the CSV files in which users list scores, with a row for each task."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from frugalrl.errors import UsageError

MAX_BYTES = 1_000_000
TASK_HEADINGS = ("envid", "env", "environment", "task", "game")
_ATARI_ID = re.compile(r"(?:ale_py:)?(?:ALE/)?(\w+?)(?:NoFrameskip|Deterministic)?-v[045]")
T = TypeVar("T")


class Sheet(NamedTuple):
    headings: list[str]
    lines: list[tuple[int, list[str]]]  # the number and the cells of each under the headings
    delimiter: str

    def column(self, name: str, spellings: Sequence[str]) -> int:
        keys = [key(heading).removesuffix("score") for heading in self.headings]
        exact = [index for index, heading in enumerate(keys) if heading == key(name)]
        found = exact or [index for index, heading in enumerate(keys) if heading in spellings]
        if len(found) != 1:
            raise ValueError(f"it needs one column {name}, and has {', '.join(self.headings)}")
        return found[0]

    def rows(self) -> Iterator[tuple[int, str, list[str]]]:
        """The line, the task, and a cell for each heading."""
        task_column = self.column("env_id", TASK_HEADINGS)
        # Files that were joined repeat the headings.
        if not (lines := [(n, cells) for n, cells in self.lines if cells != self.headings]):
            raise ValueError("it has no row under its headings")
        for line, cells in lines:
            if len(cells) > len(self.headings):
                raise ValueError(f"line {line} has more cells than there are headings")
            cells = cells + [""] * (len(self.headings) - len(cells))
            if not key(cells[task_column]):
                raise ValueError(f"line {line} has no env_id")
            yield line, cells[task_column], cells

    def number(self, cell: str, line: int) -> float:
        text = re.sub(r"(?<=\d)\s(?=\d{3})", "", cell.replace("\N{MINUS SIGN}", "-"))
        unsure = ",." if self.delimiter == ";" else ","  # with semicolons, points part thousands
        if re.fullmatch(rf"-?[1-9]\d{{0,2}}[{unsure}]\d{{3}}", text):
            advice = "If so, write digits only; if not, add a 0"
            raise ValueError(f"line {line}: is {cell} in the thousands? {advice}")
        if grouped := re.fullmatch(r"-?\d{1,3}(?:([,.])\d{3})+(?!\1)[,.]\d*", text):
            text = text.replace(grouped[1], "")
        try:
            if math.isfinite(number := float(text.replace(",", "."))):
                return number
        except ValueError:
            pass
        raise ValueError(f"line {line} has {cell!r} where it needs a number such as -20.7")


def read(path: Path, flag: str, example: str, interpret: Callable[[Sheet], T]) -> T:
    """`example` has headings that would do. A ValueError of `interpret` becomes the message."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError("it is over 1 MB")
        return interpret(_sheet(content.decode("utf-8-sig"), example))
    except UnicodeDecodeError as error:
        raise UsageError(f"{flag} {path}: save it as CSV in UTF-8") from error
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"{flag} {path}: {getattr(error, 'strerror', error)}") from error


def look_up(env_id: str, by_key: Mapping[str, T]) -> T | None:
    """By the whole id, or else by the name of its Atari game."""
    return by_key.get(key(env_id), by_key.get(atari_game(env_id)))


def atari_game(env_id: str) -> str:
    return key(match[1]) if (match := _ATARI_ID.fullmatch(env_id)) else ""


def key(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name)).casefold()


def _sheet(text: str, example: str) -> Sheet:
    """The headings may follow a title."""
    for delimiter in ",;\t":
        lines = io.StringIO(text, newline="")
        reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), []
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0].startswith("#"):
                rows.append((reader.line_num, cells))
        for index, (_, cells) in enumerate(rows):
            if cells[1:] and any(key(cell) in TASK_HEADINGS for cell in cells):
                return Sheet(cells, rows[index + 1 :], delimiter)
    raise ValueError(f"it needs a row with the headings {example}")
