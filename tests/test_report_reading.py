"""What a report makes of damaged logs, short runs and other libraries' folders."""

from pathlib import Path

import pytest
from made_up_runs import write_events, write_run

from frugalrl.tools.reports import reading

ROW = b'{"global_step": 15, "wall_time": 1, "charts/episodic_return": %s}'


@pytest.mark.parametrize(
    "line",
    [b'{"global_st', b"\0\0\xff", b"[1]", b"7", b'{"charts/episodic_return": 9}']
    + [ROW % value for value in (b"null", b"NaN", b'"9"', b"[9]")],
)
def test_a_bad_line_of_metrics_is_left_out_and_named(line):
    null = {"global_step": 30, "wall_time": 3, "losses/entropy": None}
    log = write_run("runs/a", [1, 2, 3], more=[null]) / "metrics.jsonl"
    log.write_bytes(log.read_bytes().replace(b"\n", b"\n" + line + b"\n", 1))
    (run,), problems, (note,) = reading.read_all([Path("runs")])
    assert (run.curve[:, 0].tolist(), problems) == ([10, 20, 30], [])
    assert note.endswith("runs/a/metrics.jsonl: line 2")


@pytest.mark.parametrize("place", [0, 5, 9, -5, -1], ids="length huge sum value end".split())
def test_a_damaged_tensorboard_record_is_left_out_and_named(place):
    file = write_events("runs/CartPole-v1/PPO_1", [1, 2, 3])
    size = len(content := bytearray(file.read_bytes())) // 3
    content[size + place % size] ^= 0x10
    file.write_bytes(content + content[:20])  # and a last one that is being written
    (run,), _, notes = reading.read_all([Path("runs")])
    assert run.curve[:, [0, 2]].tolist() == [[10, 1], [30, 3]]
    assert notes[0].endswith(f"tfevents.1: the record at byte {size}")
