"""The returns that count as 0 and as 1 in a task: from the user's CSV file, or Atari's own."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from frugalrl.tools.reports import score_files
from frugalrl.tools.reports.atari_scores import RANDOM_AND_HUMAN

SEEN = "the lowest return and the best score in this report"


class Scale(NamedTuple):
    low: float
    high: float
    source: str

    def apply(self, returns: Any) -> Any:
        return (returns - self.low) / (self.high - self.low)


def find(env_id: str, given: Mapping[str, Scale]) -> Scale | None:
    if own := score_files.look_up(env_id, given):
        return own
    if ends := RANDOM_AND_HUMAN.get(score_files.atari_game(env_id)):
        return Scale(*ends, "random and human play")
    return None


def read(path: Path) -> dict[str, Scale]:
    interpret = partial(_scales, source=path.name)
    return score_files.read(path, "--reference-scores", "env_id,low,high", interpret)


def _scales(sheet: score_files.Sheet, source: str) -> dict[str, Scale]:
    low_column = sheet.column("low", ("min", "random"))
    high_column = sheet.column("high", ("max", "human", "expert"))
    scales: dict[str, Scale] = {}
    for line, task, cells in sheet.rows():
        low, high = cells[low_column], cells[high_column]
        scale = Scale(sheet.number(low, line), sheet.number(high, line), source)
        if scale.low >= scale.high:
            raise ValueError(f"line {line}: low is {low}, which is not below high, {high}")
        if scales.setdefault(score_files.key(task), scale) != scale:
            raise ValueError(f"line {line} has {task} again, with other scores")
    return scales
