"""The returns that count as 0 and as 1 in a task: from the user's CSV file, or Atari's own."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from frugalrl.errors import UsageError
from frugalrl.tools.reports.atari_scores import RANDOM_AND_HUMAN

SEEN = "the lowest return and the best score in this report"
MAX_BYTES = 1_000_000
_HEADINGS = {
    "env_id": ("envid", "env", "environment", "task", "game"),
    "low": ("low", "min", "random"),
    "high": ("high", "max", "human", "expert"),
}
_ATARI_ID = re.compile(r"(?:ale_py:)?(?:ALE/)?(\w+?)(?:NoFrameskip|Deterministic)?-v[045]")


class Scale(NamedTuple):
    low: float
    high: float
    source: str

    def apply(self, returns: Any) -> Any:
        return (returns - self.low) / (self.high - self.low)


def find(env_id: str, given: Mapping[str, Scale]) -> Scale | None:
    game = _key(match[1]) if (match := _ATARI_ID.fullmatch(env_id)) else ""
    if own := given.get(_key(env_id)) or given.get(game):
        return own
    if game in RANDOM_AND_HUMAN:
        return Scale(*RANDOM_AND_HUMAN[game], "random and human play")
    return None


def read(path: Path) -> dict[str, Scale]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError("it is over 1 MB")
        return _scales(content.decode("utf-8-sig"), source=path.name)
    except UnicodeDecodeError as error:
        raise UsageError(f"--reference-scores {path}: save it as CSV in UTF-8") from error
    except (OSError, ValueError, csv.Error) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"--reference-scores {path}: {cause}") from error


def _scales(text: str, source: str) -> dict[str, Scale]:
    headings, rows, delimiter = _table(text)
    columns = [_column(name, headings) for name in _HEADINGS]
    scales: dict[str, Scale] = {}
    for line, cells in rows:
        if cells == headings:  # two files were joined
            continue
        if len(cells) > len(headings):
            raise ValueError(f"line {line} has more cells than there are headings")
        name, low, high = (cells[column] if column < len(cells) else "" for column in columns)
        if not _key(name):
            raise ValueError(f"line {line} has no env_id")
        scale = Scale(_number(low, line, delimiter), _number(high, line, delimiter), source)
        if scale.low >= scale.high:
            raise ValueError(f"line {line}: low is {low}, which is not below high, {high}")
        if scales.setdefault(_key(name), scale) != scale:
            raise ValueError(f"line {line} has {name} again, with other scores")
    if not scales:
        raise ValueError("it has no row under its headings")
    return scales


def _table(text: str) -> tuple[list[str], list[tuple[int, list[str]]], str]:
    """The headings, which may follow a title, each later row with its line, and the delimiter."""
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
            if cells[1:] and any(_key(cell) in _HEADINGS["env_id"] for cell in cells):
                return cells, rows[index + 1 :], delimiter
    raise ValueError("it needs a row with the headings env_id,low,high")


def _column(name: str, headings: list[str]) -> int:
    keys = [_key(heading).removesuffix("score") for heading in headings]
    exact = [index for index, key in enumerate(keys) if key == _key(name)]
    found = exact or [index for index, key in enumerate(keys) if key in _HEADINGS[name]]
    if len(found) != 1:
        raise ValueError(f"it needs one column {name}, and has {', '.join(headings)}")
    return found[0]


def _number(cell: str, line: int, delimiter: str) -> float:
    text = re.sub(r"(?<=\d)\s(?=\d{3})", "", cell.replace("\N{MINUS SIGN}", "-"))
    unsure = ",." if delimiter == ";" else ","  # semicolons come with points between thousands
    if re.fullmatch(rf"-?[1-9]\d{{0,2}}[{unsure}]\d{{3}}", text):
        raise ValueError(
            f"line {line}: is {cell} in the thousands? If so, write digits only; if not, add a 0"
        )
    if grouped := re.fullmatch(r"-?\d{1,3}(?:([,.])\d{3})+(?!\1)[,.]\d*", text):
        text = text.replace(grouped[1], "")
    try:
        if math.isfinite(number := float(text.replace(",", "."))):
            return number
    except ValueError:
        pass
    raise ValueError(f"line {line} has {cell!r} where it needs a number such as -20.7")


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name)).casefold()
