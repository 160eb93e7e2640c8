"""replay.py with nothing but NumPy and lz4, and recorded episodes."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import lz4
import numpy as np
import pytest
from helpers import ROOT

from frugalrl import ArraySpec
from replay import Replay

RELEASE_1 = ROOT / "tests/fixtures/release_1"
STORED_FILES = f"""
import numpy as np
from replay import Replay
replay = Replay(150, (3, 16, 16), np.uint8, stacked=True, alpha=0.6)
replay.load("{RELEASE_1}/replay/replay.npz")
batch = replay.sample(64, n_step=3, gamma=0.5, beta=0.4)
np.testing.assert_equal(batch._asdict(), dict(np.load("{RELEASE_1}/replay/next_batch.npz")))
"""


def run_alone(program):
    """In a Python that has a copy of replay.py, those two packages, and no others."""
    Path("packages").mkdir()
    for package in (Path(module.__file__).parent for module in (np, lz4)):
        for path in package.parent.glob(f"{package.name}*"):
            Path("packages", path.name).symlink_to(path)
    shutil.copy(ROOT / "replay.py", "packages")
    check = "\nimport importlib.util as u; assert not any(map(u.find_spec, ['frugalrl', 'jax']))"
    program = f"import sys; sys.path.append('packages')\n{program}{check}"
    subprocess.run([sys.executable, "-I", "-S", "-c", program], check=True)


def test_the_examples_of_its_page_run():
    page = (ROOT / "docs/replay.md").read_text()
    program = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    methods = "add_steps add_episode sample sample_sequences update_priorities batches save load"
    assert all(f".{method}(" in program for method in methods.split())
    run_alone(program)


def test_the_released_example_runs_and_the_released_files_load():
    run_alone((RELEASE_1 / "replay_example.py").read_text() + STORED_FILES)


@pytest.mark.parametrize("terminated", [True, False, [False, False, True]])
def test_a_recorded_episode_gives_the_returns_worked_out_by_hand(terminated):
    replay = Replay(10, (), seed=0)
    replay.add_episode([0, 1, 2, 3], actions=[0, 1, 2], rewards=[1, 2, 4], terminated=terminated)
    replay.add_episode([3, 9], actions=[3], rewards=[8], terminated=False)  # from the same obs
    batch = replay.sample(200, n_step=2, gamma=0.5)
    rows = set(zip(batch.obs, batch.rewards, batch.discounts, batch.next_obs, strict=True))
    goes_on = not np.any(terminated)
    assert rows == {
        (0, 2, 0.25, 2),
        (1, 4, 0.25 * goes_on, 3),
        (2, 4, 0.5 * goes_on, 3),
        (3, 8, 0.5, 9),
    }


def test_many_recorded_episodes_of_stacks_wrap_the_ring_and_hold_no_more_memory():
    specs = {"screen": ArraySpec((2, 8, 8), np.uint8, stacked=True), "time": ArraySpec()}
    replay, sizes = Replay(50, specs, columns={"value": ArraySpec()}, seed=0), []
    for start, length in zip(range(0, 240, 4), np.resize([1, 3, 17, 50, 8], 60), strict=True):
        times = start + np.arange(length + 1)
        screens = np.add.outer(times, np.arange(2)[:, None, None] + np.zeros((8, 8), int))
        obs = {"screen": screens.astype(np.uint8), "time": times.astype(np.float32)}
        replay.add_episode(obs, times[:-1], np.ones(length), True, value=-obs["time"][:-1])
        batch = replay.sample(100, n_step=3, gamma=1)
        assert np.array_equal(batch.obs["screen"][:, 0, 0, 0], batch.actions % 256)
        assert np.array_equal(
            batch.next_obs["screen"][:, 1, 0, 0], (batch.actions + batch.rewards + 1) % 256
        )
        assert np.array_equal(batch.value, -batch.obs["time"])
        sizes.append(replay.nbytes)
    assert max(sizes[30:]) < 1.1 * max(sizes[:30])


@pytest.mark.parametrize(
    ("obs", "actions", "rewards", "message"),
    [
        ([0, 1], [0, 0], [0, 0], "one more observation"),
        ([0], [], [], "needs an action"),
        ([0, 1, 2], [0, 0], [0], "rewards has shape"),
        (range(7), [0] * 6, [0] * 6, "does not fit"),
    ],
)
def test_a_bad_episode_is_refused_and_stores_nothing(obs, actions, rewards, message):
    replay = Replay(5, ())
    with pytest.raises(ValueError, match=message):
        replay.add_episode(obs, actions, rewards, terminated=True)
    assert len(replay) == 0
