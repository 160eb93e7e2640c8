"""The pictures of all tasks together. Each method has one colour in all of them."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from frugalrl.tools.reports import aggregates, drawing
from frugalrl.tools.reports.aggregates import Estimate
from frugalrl.tools.reports.comparing import MEASURES, Comparison, Method
from frugalrl.tools.reports.drawing import Picture
from frugalrl.tools.reports.reading import Record

_NAMES = ("aggregate-scores", "aggregate-profiles", "aggregate-improvement", "aggregate-curve")
_POINTS = 50


def draw_all(comparison: Comparison) -> list[Picture]:
    labels = [method.label for method in comparison.methods + comparison.published]
    titles = "Aggregate scores", "Performance profiles", "Probability of improvement", "Learning"
    captions = (
        "The IQM is the mean of the middle half of all runs. The median and the mean are over the "
        "tasks' means. The optimality gap is the mean shortfall from 1, so lower is better.",
        "The share of runs whose normalised score is above each value.",
        "The chance that a run of the best setting by the IQM beats a run of another, on a "
        "task picked at random. It says nothing of the margin.",
        "The IQM of the normalised training returns, as far as all of a setting's runs have come.",
    )
    with matplotlib.rc_context(drawing.STYLE):
        drawn = [draw(comparison) for draw in (_scores, _profiles, _improvement, _learning)]
        return [
            Picture(name, title, caption, *drawing.saved(figure, labels))
            for name, title, caption, figure in zip(_NAMES, titles, captions, drawn, strict=True)
            if figure
        ]


def curve(comparison: Comparison, method: Method) -> tuple[np.ndarray, Estimate] | None:
    """Shares of each task's longest run, and the IQM there."""
    shares = np.linspace(0, 1, _POINTS + 1)[1:]
    tasks = [
        scale.apply(np.transpose([_returns_at(run, shares * steps) for run in runs]))
        for runs, scale, steps in zip(
            method.runs, comparison.scales, _budgets(comparison), strict=True
        )
    ]  # each [points, seeds]
    if not (is_known := np.isfinite(np.concatenate(tasks, axis=1)).all(axis=1)).any():
        return None
    tasks = [task[is_known] for task in tasks]
    return shares[is_known], aggregates.interquartile_mean(tasks)


def _budgets(comparison: Comparison) -> list[int]:
    by_task = zip(*(method.runs for method in comparison.methods), strict=True)
    return [max(run.steps for runs in task for run in runs) for task in by_task]


def _returns_at(run: Record, steps: np.ndarray) -> np.ndarray:
    if not len(run.curve):
        return np.full(len(steps), np.nan)
    returns = np.interp(steps, run.curve[:, 0], run.curve[:, 2], left=np.nan)
    return np.where(steps <= 1.02 * run.steps, returns, np.nan)  # scripts round their totals


def _bar(axes: Axes, row: int, estimate: Estimate, index: int) -> None:
    colour = drawing.colour(index)
    if np.isfinite(estimate.low):
        axes.barh(row, estimate.high - estimate.low, 0.6, estimate.low, color=colour, alpha=0.7)
    axes.vlines(estimate.value, row - 0.3, row + 0.3, color="black")
    axes.use_sticky_edges = False


def _scores(comparison: Comparison) -> Figure:
    methods = comparison.methods + comparison.published
    figure, panels = drawing.with_rows([method.label for method in methods], "", len(MEASURES))
    for axes, name in zip(panels, MEASURES, strict=True):
        for index, method in enumerate(methods):
            _bar(axes, index, method.estimates[name], index)
        axes.set_title(name)
        axes.xaxis.set_major_locator(MaxNLocator(3))
    figure.supxlabel("normalised score", fontsize="medium")
    return figure


def _improvement(comparison: Comparison) -> Figure | None:
    if not comparison.chances:
        return None
    labels = [method.label for method in comparison.methods]
    figure, (axes,) = drawing.with_rows(list(comparison.chances), "", 1)
    for row, (label, chance) in enumerate(comparison.chances.items()):
        _bar(axes, row, chance, labels.index(label))
    axes.axvline(0.5, color="0.5", linestyle=":")
    best = drawing.wrapped(comparison.best.label)
    axes.set(xlim=(-0.02, 1.02), xlabel=f"chance that {best} is better")
    return figure


def _profiles(comparison: Comparison) -> Figure:
    scores = np.concatenate([task for method in comparison.methods for task in method.scores])
    # A few Atari games reach hundreds of times the human score.
    low, high = min(scores.min(), 0), max(min(scores.max(), 8), 1)
    thresholds = np.linspace(low, 1.02 * high, 4 * _POINTS)
    lines = [
        (thresholds, aggregates.profile(method.scores, thresholds)) for method in comparison.methods
    ]
    figure, axes = _bands(comparison, lines)
    axes.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.02, 1.02))
    return figure


def _learning(comparison: Comparison) -> Figure | None:
    lines = [curve(comparison, method) for method in comparison.methods]
    if not any(lines):
        return None
    budgets = _budgets(comparison)
    is_in_steps = max(budgets) <= 1.05 * min(budgets)
    unit = max(budgets) if is_in_steps else 1
    figure, axes = _bands(comparison, [line and (unit * line[0], line[1]) for line in lines])
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if is_in_steps else PercentFormatter(1))
    axes.set(xlabel="steps" if is_in_steps else "share of each task's steps", xlim=(0, unit))
    axes.set_ylabel("IQM of the normalised return")
    return figure


def _bands(
    comparison: Comparison, lines: Sequence[tuple[np.ndarray, Estimate] | None]
) -> tuple[Figure, Axes]:
    labels = [method.label for method in comparison.methods]
    (figure, axes), handles = drawing.with_legend(labels), []
    for index, line in enumerate(lines):
        x, (value, low, high) = line or ([], ([], [], []))
        colour, marker = drawing.colour(index), "o" if len(x) == 1 else ""
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
        handles += axes.plot(x, value, drawing.dashes(index), color=colour, marker=marker)
    figure.legend(handles, list(map(drawing.wrapped, labels)), loc="outside right upper")
    return figure, axes
