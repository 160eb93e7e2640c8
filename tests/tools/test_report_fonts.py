"""Labels in scripts that Matplotlib's own font lacks."""

from pathlib import Path

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from made_up_runs import run_report, write_run
from matplotlib import font_manager

# Matplotlib warns of each character that it draws as a box.
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def only_the_fonts_of_this_folder(monkeypatch):
    manager = font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", list(manager.ttflist))
    monkeypatch.setattr(
        font_manager, "findSystemFonts", lambda: list(map(str, Path.cwd().glob("*.ttf")))
    )


def install_font(name, chars):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((400, 800))
    pen.lineTo((800, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, chars), "triangle"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": name, "styleName": "Regular", "psName": name})
    builder.setupOS2()
    builder.setupPost()
    builder.save(f"{name}.ttf")


def test_labels_are_drawn_with_the_installed_fonts_that_have_them(capsys):
    install_font("Chinese", "我们的")
    install_font("Japanese", "めいろ")
    Path("damaged.ttf").write_text("no font")
    write_run("runs/a")
    run_report("runs --label a 我们的 --label Task-v0 めいろ")
    pdf = Path("report/curves-steps.pdf").read_bytes()
    assert b"+Chinese" in pdf
    assert b"+Japanese" in pdf
    assert "font" not in capsys.readouterr().err


@pytest.mark.parametrize(("label", "package"), [("提案", "cjk"), ("नया", "core")])
def test_a_font_that_is_lacking_is_named(label, package, capsys):
    write_run("runs/a")
    run_report(f"runs --label a {label}")
    assert f"fonts-noto-{package}" in capsys.readouterr().err
