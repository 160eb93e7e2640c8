"""Reading the manual."""

import re
import shlex

from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(page):
    return (ROOT / page).read_text("utf-8")


def section(page, heading):
    """With its subsections."""
    return read(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def blocks(text, language=""):
    found = re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M)
    return [code for its_language, code in found if its_language == language]


def commands(text):
    """The program and the flags of each line that starts with `python`."""
    lines = re.findall(r"^python (-m )?(\S+)(.*)", text.replace("\\\n", ""), re.M)
    return [
        (ROOT / f"{name}.py" if is_module else name, shlex.join(shlex.split(flags, comments=True)))
        for is_module, name, flags in lines
    ]
