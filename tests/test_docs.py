import re

import pytest
from helpers import ROOT

from dqn_atari import Args
from frugalrl.flags import flag


@pytest.mark.parametrize("page", ["replay.md", "environments.md"])
def test_python_examples_run(page):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    exec(example, {})


def test_every_flag_is_in_the_docs():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    named = set(re.findall(r"--[a-z-]+", text.replace("--no-", "--")))
    assert {flag(name) for name in vars(Args())} <= named
