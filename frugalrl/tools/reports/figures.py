"""A task's pictures. Each setting has one colour and one place in all of them."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from frugalrl.logs import timing
from frugalrl.tools.reports import drawing
from frugalrl.tools.reports.drawing import Picture
from frugalrl.tools.reports.grouping import Setting, Task
from frugalrl.tools.reports.tables import number

_POINTS = 300
_STEPS, _SECONDS = 0, 1  # columns of a curve
_RESUMED: Any = dict(marker="v", markersize=6, markeredgecolor="black", linestyle="none")


def draw_all(task: Task) -> list[Picture]:
    runs, drawn = [run for setting in task.settings for run in setting.runs], []

    def add(name: str, title: str, caption: str, figure: Figure) -> None:
        drawn.append(Picture(name, title, caption, *drawing.saved(figure, _labels(task))))

    with matplotlib.rc_context(drawing.STYLE):
        if any(len(run.curve) for run in runs):
            caption = (
                f"At each point, the mean return of the {runs[0].window}. A line is the mean of "
                "the seeds that came so far, and its band runs from their lowest to their highest."
            )
            add("curves-steps", "Learning, by steps", caption, _curves(task, _STEPS))
            caption = (
                "The same by each run's own wall time, without the gaps between restarts. A seed "
                "that has finished keeps its last value."
            )
            add("curves-time", "Learning, by wall time", caption, _curves(task, _SECONDS))
        if any(run.returns is not None for run in runs):
            caption = (
                "Fresh episodes of every seed's best model, together. A box spans the quartiles "
                "around the median, and its whiskers up to 1.5 times that. Diamonds are the "
                "seeds' means."
            )
            add("returns", "Returns of the best models", caption, _boxes(task, zoom=False))
            caption = "On the boxes of the better half. An arrow gives a median beyond the edge."
            add("returns-zoomed", "The same, zoomed", caption, _boxes(task, zoom=True))
        caption = "Means over seeds; dots are single runs. Runs side by side may slow each other."
        add("time", "Time and speed", caption, _times(task))
    return drawn


def band(setting: Setting, axis: int) -> np.ndarray:
    """Rows of x, and the lowest, mean and highest of the seeds that have come so far."""
    runs = [run for run in setting.runs if len(run.curve)]
    if not runs:
        return np.zeros((4, 0))
    ends = [run.curve[i, axis] for run in runs for i in (0, -1)]
    x = np.union1d(np.linspace(min(ends), max(ends), _POINTS), ends)
    y = np.zeros((len(runs), len(x)))
    for row, run in zip(y, runs, strict=True):
        # Seeds finish at different times, and the mean would jump as each one left it.
        after = run.curve[-1, 2] if axis != _STEPS and run.state == "finished" else np.nan
        row[:] = np.interp(x, run.curve[:, axis], run.curve[:, 2], left=np.nan, right=after)
    x, y = x[covered := ~np.isnan(y).all(axis=0)], y[:, covered]
    return np.stack([x, np.nanmin(y, axis=0), np.nanmean(y, axis=0), np.nanmax(y, axis=0)])


def _labels(task: Task) -> list[str]:
    """A line that is the mean of the seeds that are left must say so."""
    labels = []
    for setting in task.settings:
        crashed = sum(run.state == "failed" for run in setting.runs)
        labels.append(
            setting.label + f" ({crashed} of {len(setting.runs)} crashed)" * bool(crashed)
        )
    return labels


def _curves(task: Task, axis: int) -> Figure:
    figure, axes = drawing.with_legend(_labels(task))
    handles, labels = [], list(map(drawing.wrapped, _labels(task)))
    for index, setting in enumerate(task.settings):
        x, low, mean, high = band(setting, axis)
        colour, dashes = drawing.colour(index), drawing.dashes(index)
        axes.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0)
        handles += axes.plot(x, mean, dashes, color=colour, marker="o" if len(x) == 1 else "")
        for run in setting.runs:
            if len(run.curve) and len(at := run.restarts[:, axis]):
                height = np.interp(at, run.curve[:, axis], run.curve[:, 2])
                axes.plot(at, height, color=colour, zorder=3, gid="resumed", **_RESUMED)
    if any(line.get_gid() for line in axes.lines):
        handles.append(Line2D([], [], color="white", **_RESUMED))
        labels.append("a run was resumed")
    axes.set(title=task.name, xlabel=["steps", "seconds"][axis], ylabel="return")
    axes.set_xlim(left=0)
    if axis == _STEPS:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(handles, labels, loc="outside right upper", title=task.label_title)
    return figure


def _boxes(task: Task, zoom: bool) -> Figure:
    figure, (axes,) = drawing.with_rows(_labels(task), task.label_title, 1)
    quartiles = {}
    for index, setting in enumerate(task.settings):
        if not (seeds := [run.returns for run in setting.runs if run.returns is not None]):
            continue
        quartiles[index] = np.percentile(pooled := np.concatenate(seeds), [25, 50, 75])
        axes.boxplot(
            pooled,
            positions=[index],
            orientation="horizontal",
            widths=0.6,
            manage_ticks=False,
            patch_artist=True,
            boxprops={"facecolor": (drawing.colour(index), 0.45)},
            medianprops={"color": "black", "linewidth": 1.5},
            flierprops={"marker": ".", "markersize": 2, "markeredgecolor": "0.5"},
        )
        means = [seed.mean() for seed in seeds]
        axes.plot(means, [index] * len(means), "D", ms=4, color="white", mec="black", zorder=3)
    axes.set(title=task.name, xlabel="return of an episode")
    if zoom:
        better = sorted(quartiles.values(), key=lambda box: box[1])[len(quartiles) // 2 :]
        low, high = np.min(better), np.max(better)
        margin = 0.15 * (high - low) or 0.05 * abs(high) or 1
        axes.set_xlim(low - margin, high + margin)
        for index, (_, median, _) in quartiles.items():
            if median < low - margin:
                text, ground = f"← {number(median)}", {"color": "white", "pad": 1}
                axes.text(low - 0.95 * margin, index, text, va="center", bbox=ground, zorder=4)
    return figure


def _times(task: Task) -> Figure:
    figure, (total, speed, shares) = drawing.with_rows(
        _labels(task), task.label_title, 3, spare=0.6
    )
    runs = [run for setting in task.settings for run in setting.runs]
    phases = list(dict.fromkeys([*timing.PHASES, *(p for run in runs for p in run.seconds)]))
    spent = np.zeros((len(task.settings), len(phases)))
    for index, setting in enumerate(task.settings):
        timed = setting.timed_runs
        seconds = np.array([[run.seconds.get(p, 0) for p in phases] for run in timed])
        spent[index] = 100 * seconds.sum(axis=0) / max(seconds.sum(), 1e-9)
        for panel, values in (total, seconds.sum(axis=1)), (speed, [r.speed for r in timed]):
            panel.barh(index, np.mean(values), color=drawing.colour(index), alpha=0.6)
            panel.plot(values, [index] * len(values), ".", color="black", markersize=4)
    starts, palette = spent.cumsum(axis=1) - spent, matplotlib.colormaps["Set3"]
    for column in np.flatnonzero(spent.max(axis=0) >= 0.1):
        style: Any = {"left": starts[:, column], "color": palette(column % 12), "edgecolor": "0.4"}
        shares.barh(range(len(spent)), spent[:, column], label=phases[column], lw=0.3, **style)
    total.set(title="Training time", xlabel="seconds")
    speed.set(title="Speed while learning", xlabel="steps a second")
    shares.set(title="Where the time went", xlabel="%", xlim=(0, 100))
    speed.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
    if spent.any():
        figure.legend(loc="outside lower right", ncols=5)
    return figure
