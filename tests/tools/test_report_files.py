"""A report replaces and deletes only what a report wrote."""

from pathlib import Path

import pytest
from helpers import contents
from made_up_runs import run_report, write_run

import report
from frugalrl import UsageError, files
from frugalrl.report.write import LIST, replace_own_files

pytestmark = pytest.mark.usefixtures("without_figures")

HERE = Path()


def test_the_users_files_in_the_folder_of_a_report_stay():
    write_run("runs/a")
    for name in ("aggregate.py", "aggregate.csv", "results.tex"):
        Path(name).write_text("mine")
    before = contents(".")
    with pytest.raises(UsageError, match=r"would replace results\.tex in \., which you made"):
        report.main(["runs", "--out", "."])
    assert contents(".") == before

    Path("results.tex").rename("mine.tex")
    assert report.main(["runs", "--out", "."]) == 0
    assert Path("aggregate.py").read_text() == Path("aggregate.csv").read_text() == "mine"


def test_a_report_is_renewed_and_one_of_an_earlier_release_is_refused():
    write_run("runs/a")
    run_report("runs")
    write_run("runs/b", seed=2)
    assert run_report("runs")[0]["seeds"] == "2"
    Path("report", LIST).unlink()
    with pytest.raises(UsageError, match=r"an earlier release wrote\. Move or delete"):
        run_report("runs/a")


def test_a_file_that_was_edited_is_neither_replaced_nor_deleted():
    replace_own_files(HERE, {"kept": b"1", "edited": b"1", "outdated": b"1"})
    Path("edited").write_text("mine")
    with pytest.raises(UsageError, match="would replace edited in"):
        replace_own_files(HERE, {"kept": b"2", "edited": b"2"})
    assert Path("kept").read_text() == "1"
    replace_own_files(HERE, {"kept": b"2"})
    assert {path.name: path.read_text() for path in HERE.glob("[!.]*")} == {
        "kept": "2",
        "edited": "mine",
    }


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.symlink_to("paper/table")])
def test_a_folder_or_a_link_is_not_replaced(make):
    make(Path("table"))
    with pytest.raises(UsageError, match="would replace table in"):
        replace_own_files(HERE, {"table": b"1"})


def test_a_report_that_was_cut_off_is_renewed(monkeypatch):
    def write_all_but_b(path, content):
        if path.name == "b":
            raise KeyboardInterrupt
        path.write_bytes(content)

    replace_own_files(HERE, {"a": b"1", "b": b"1"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write", write_all_but_b)
        replace_own_files(HERE, {"a": b"2", "b": b"2"})
    replace_own_files(HERE, {"a": b"3", "b": b"3"})
    assert Path("a").read_text() == Path("b").read_text() == "3"
