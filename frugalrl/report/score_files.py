"""Scores to compare with: the CSV files in which users list them, and Atari's own."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from frugalrl.errors import UsageError, warn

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


def _read_sheet(path: Path, flag: str, example: str, interpret: Callable[[Sheet], T]) -> T:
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


# The returns that count as 0 and as 1 in a task

SEEN = "the lowest return and the best score in this report"


class Scale(NamedTuple):
    low: float
    high: float
    source: str

    def apply(self, returns: Any) -> Any:
        return (returns - self.low) / (self.high - self.low)


def scale_of(env_id: str, given: Mapping[str, Scale]) -> Scale | None:
    if own := look_up(env_id, given):
        return own
    if ends := RANDOM_AND_HUMAN.get(atari_game(env_id)):
        return Scale(*ends, "random and human play")
    return None


def read_scales(path: Path) -> dict[str, Scale]:
    interpret = partial(_scales, source=path.name)
    return _read_sheet(path, "--reference-scores", "env_id,low,high", interpret)


def _scales(sheet: Sheet, source: str) -> dict[str, Scale]:
    low_column = sheet.column("low", ("min", "random"))
    high_column = sheet.column("high", ("max", "human", "expert"))
    scales: dict[str, Scale] = {}
    for line, task, cells in sheet.rows():
        low, high = cells[low_column], cells[high_column]
        scale = Scale(sheet.number(low, line), sheet.number(high, line), source)
        if scale.low >= scale.high:
            raise ValueError(f"line {line}: low is {low}, which is not below high, {high}")
        if scales.setdefault(key(task), scale) != scale:
            raise ValueError(f"line {line} has {task} again, with other scores")
    return scales


# A paper's table of scores, with a row for each task and a column for each method

Published = dict[str, dict[str, float]]  # by method, and then by the task's key
MAX_METHODS = 50  # each is a row of a figure
_BLANKS = ("", "na", "nan")  # as keys, so dashes and N/A too
# Headings of numbers that are no scores, in lower case and with spaces between their words.
_NO_METHOD = re.compile(
    r"((n|num|no|number of|total|training|env|environment|publication) ?)?"
    r"(year|date|seed|run|trial|episode|(time ?)?step|frame|budget|citation|action)s?( .)?"
    r"|n|no|id|index|rank|page|version|unnamed \d+"
    r"|(.* )?(std|stdev|std dev|stderr|sd|se|sem|ci|ci ?95|deviation|error|variance)"
)


def read_published(path: Path) -> Published:
    return _read_sheet(path, "--published", "env_id,METHOD", _published)


def _published(sheet: Sheet) -> Published:
    task_column = sheet.column("env_id", TASK_HEADINGS)
    rows = list(sheet.rows())
    methods = {}
    for column, name in enumerate(sheet.headings):
        cells = [row[2][column] for row in rows if key(row[2][column]) not in _BLANKS]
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

    scores: Published = {name: {} for name in names}
    for line, task, cells in rows:
        for column, method in methods.items():
            if key(cells[column]) in _BLANKS:
                continue
            score = sheet.number(cells[column], line)
            if scores[method].setdefault(key(task), score) != score:
                raise ValueError(f"line {line} has {task} again, with other scores")
    return scores


def _is_remarks(cells: list[str]) -> bool:
    """It has words, and no cell that starts as a number does."""
    return bool(cells) and not any(key(cell)[0].isdecimal() for cell in cells)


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


# Scores of random play and of a human tester in the 57 Atari games, with no-op starts. They are
# DeepMind's measurements (Mnih et al. 2015, Wang et al. 2016), as its DQN Zoo lists them (Quan and
# Ostrovski 2020, Apache License 2.0).

RANDOM_AND_HUMAN = {
    "alien": (227.8, 7127.7),
    "amidar": (5.8, 1719.5),
    "assault": (222.4, 742.0),
    "asterix": (210.0, 8503.3),
    "asteroids": (719.1, 47388.7),
    "atlantis": (12850.0, 29028.1),
    "bankheist": (14.2, 753.1),
    "battlezone": (2360.0, 37187.5),
    "beamrider": (363.9, 16926.5),
    "berzerk": (123.7, 2630.4),
    "bowling": (23.1, 160.7),
    "boxing": (0.1, 12.1),
    "breakout": (1.7, 30.5),
    "centipede": (2090.9, 12017.0),
    "choppercommand": (811.0, 7387.8),
    "crazyclimber": (10780.5, 35829.4),
    "defender": (2874.5, 18688.9),
    "demonattack": (152.1, 1971.0),
    "doubledunk": (-18.6, -16.4),
    "enduro": (0.0, 860.5),
    "fishingderby": (-91.7, -38.7),
    "freeway": (0.0, 29.6),
    "frostbite": (65.2, 4334.7),
    "gopher": (257.6, 2412.5),
    "gravitar": (173.0, 3351.4),
    "hero": (1027.0, 30826.4),
    "icehockey": (-11.2, 0.9),
    "jamesbond": (29.0, 302.8),
    "kangaroo": (52.0, 3035.0),
    "krull": (1598.0, 2665.5),
    "kungfumaster": (258.5, 22736.3),
    "montezumarevenge": (0.0, 4753.3),
    "mspacman": (307.3, 6951.6),
    "namethisgame": (2292.3, 8049.0),
    "phoenix": (761.4, 7242.6),
    "pitfall": (-229.4, 6463.7),
    "pong": (-20.7, 14.6),
    "privateeye": (24.9, 69571.3),
    "qbert": (163.9, 13455.0),
    "riverraid": (1338.5, 17118.0),
    "roadrunner": (11.5, 7845.0),
    "robotank": (2.2, 11.9),
    "seaquest": (68.4, 42054.7),
    "skiing": (-17098.1, -4336.9),
    "solaris": (1236.3, 12326.7),
    "spaceinvaders": (148.0, 1668.7),
    "stargunner": (664.0, 10250.0),
    "surround": (-10.0, 6.5),
    "tennis": (-23.8, -8.3),
    "timepilot": (3568.0, 5229.2),
    "tutankham": (11.4, 167.6),
    "upndown": (533.4, 11693.2),
    "venture": (0.0, 1187.5),
    "videopinball": (16256.9, 17667.9),
    "wizardofwor": (563.5, 4756.5),
    "yarsrevenge": (3092.9, 54576.9),
    "zaxxon": (32.5, 9173.3),
}
