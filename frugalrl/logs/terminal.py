"""What a run shows in the terminal: a bar, or plain lines when the output is a file."""

import sys
import time
from collections import deque
from datetime import timedelta

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn

from frugalrl.logs.numbers import score_text

_SECONDS_BETWEEN_LINES = 15
_SECONDS_BETWEEN_REDRAWS = 0.5

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: RenderableType) -> None:
    console.print(message)


class Speed:
    """Steps a second, over the last readings that had new steps.

    A script may play a whole episode at once and then learn for long, as TD7 does. That time counts
    towards the next steps.
    """

    def __init__(self, now: float, step: int, readings: int) -> None:
        self._readings = deque([(now, step)], maxlen=readings + 1)

    def read(self, now: float, step: int) -> float:
        if step != self._readings[-1][1]:
            self._readings.append((now, step))
        (start, first_step), (end, last_step) = self._readings[0], self._readings[-1]
        return (last_step - first_step) / (end - start) if end > start else 0.0


class Display:
    def __init__(self, total_steps: int, step: int) -> None:
        self._total_steps = total_steps
        self._bar = None
        self._period: float = _SECONDS_BETWEEN_LINES
        if sys.stdout.isatty():
            columns = BarColumn(None), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=console, auto_refresh=False, expand=True)
            self._task = self._bar.add_task("starting", total=total_steps, completed=step)
            self._bar.start()
            self._period = _SECONDS_BETWEEN_REDRAWS
        self._scores: deque[float] = deque(maxlen=20)
        self._shown_at = time.monotonic()
        self._speed = Speed(self._shown_at, step, readings=20 if self._bar else 1)

    def advance(self, step: int, scores: list[float]) -> None:
        self._scores.extend(scores)
        if time.monotonic() - self._shown_at >= self._period:
            self._show(step)

    def close(self, step: int) -> None:
        self._show(step)
        if self._bar:
            self._bar.stop()

    def _show(self, step: int) -> None:
        self._shown_at = time.monotonic()
        speed = self._speed.read(self._shown_at, step)
        score = score_text(sum(self._scores) / len(self._scores)) if self._scores else "-"
        steps_left = max(self._total_steps - step, 0)
        left = timedelta(seconds=round(min(steps_left / speed, 1e9))) if speed else "-"
        text = (
            f"step {step:,}/{self._total_steps:,}  score {score}  {speed:,.0f} steps/s  {left} left"
        )
        if self._bar:
            self._bar.update(self._task, completed=step, description=text, refresh=True)
        else:
            say(text)
