"""What all figures share: their style, their colours and their files."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

WIDTH = 10.5
STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # many conferences refuse the default, Type 3
}
_SHORT_LABEL = 24


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes


def saved(figure: Figure, labels: Sequence[str]) -> tuple[bytes, bytes]:
    """As PNG and as PDF. If the labels leave room, the PDF is as narrow as a paper's page."""
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    if max(map(len, labels)) <= _SHORT_LABEL:
        width, height = figure.get_size_inches()
        figure.set_size_inches(0.7 * width, 0.85 * height)
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return png.getvalue(), pdf.getvalue()


def colour(index: int) -> Any:
    return matplotlib.colormaps["tab10"](index % 10)


def dashes(index: int) -> str:
    return ["-", "--", ":", "-."][index // 10 % 4]


def wrapped(label: str) -> str:
    return "\n".join(textwrap.wrap(label, 48, max_lines=2, placeholder="..."))


def with_legend(labels: Sequence[str]) -> tuple[Figure, Axes]:
    """One panel, high enough for a legend of these beside it."""
    lines = sum(1 + wrapped(label).count("\n") for label in labels)
    figure = Figure((WIDTH, max(4.6, 0.26 * lines + 0.9)), layout="constrained")
    axes = figure.subplots()
    axes.grid()
    return figure, axes


def with_rows(
    labels: Sequence[str], title: str, panels: int, spare: float = 0
) -> tuple[Figure, list[Axes]]:
    """Panels with a row for each label, from the top down."""
    count, labels = len(labels), list(map(wrapped, labels))
    row = 0.42 if any("\n" in label for label in labels) else 0.34
    figure = Figure((WIDTH, 1.3 + spare + row * count), layout="constrained")
    axes = list(figure.subplots(1, panels, sharey=True, squeeze=False)[0])
    axes[0].set_yticks(range(count), labels)
    axes[0].set(ylim=(count - 0.5, -0.5), ylabel=title)
    for panel in axes:
        panel.grid(axis="x")
    return figure, axes
