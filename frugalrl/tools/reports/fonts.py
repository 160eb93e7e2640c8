"""Finds installed fonts for the characters that Matplotlib's own lacks."""

import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font


@contextmanager
def covering(texts: Iterable[str], notes: list[str]) -> Iterator[None]:
    """Figures that are drawn and saved within it show these texts, or a note says why not."""
    lacking = {char for text in texts for char in text if char.isprintable()}
    lacking -= _known(font_manager.findfont(font_manager.FontProperties()), lacking)
    style: Any = {"font.family": list(matplotlib.rcParams["font.family"])}
    for path in _useful(lacking):
        if known := _known(path, lacking):
            lacking -= known
            font_manager.fontManager.addfont(path)
            style["font.family"].append(FT2Font(path).family_name)
    if lacking:
        notes.append(_advice("".join(sorted(lacking))))
    with matplotlib.rc_context(style), warnings.catch_warnings():
        if lacking:
            warnings.filterwarnings("ignore", "Glyph .* missing from|.* does not support")
        yield


def _useful(chars: set[str]) -> list[str]:
    """Those with the most of them first. Matplotlib's own list lacks fonts that are newer."""
    paths = sorted(font_manager.findSystemFonts()) if chars else []
    counts = {path: len(_known(path, chars)) for path in paths}
    return sorted(filter(counts.get, paths), key=lambda p: (-counts[p], "Serif" in p, "Bold" in p))


def _known(path: str, chars: set[str]) -> set[str]:
    with suppress(OSError, RuntimeError):  # a damaged file, or one of bitmaps
        font = FT2Font(path)
        if font.scalable and "lastresort" not in Path(path).name.lower():  # that has only boxes
            return {char for char in chars if font.get_char_index(ord(char))}
    return set()


def _advice(chars: str) -> str:
    is_cjk = any(unicodedata.east_asian_width(c) in "WFH" and c.isalpha() for c in chars)
    font, package = ("Noto Sans CJK", "cjk") if is_cjk else ("Noto Sans", "core")
    return (
        f"No installed font has {chars}, so the figures show boxes. Install {font} (on Debian and "
        f"Ubuntu: apt install fonts-noto-{package}), and write the report again."
    )
