"""From run folders to a page, figures and a table. `report.py` is the public way in."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from frugalrl.errors import warn
from frugalrl.logs.terminal import say
from frugalrl.storage import files
from frugalrl.tools.options import at_least


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--eval-episodes",
        "--eval_episodes",
        type=at_least(0),
        default=100,
        metavar="N",
        help="fresh episodes for each run's best model in the report; 100, or 0 for none",
    )


def write(folders: Sequence[Path], out: Path, episodes: int, at_once: int | None) -> bool:
    """Returns whether every run could be read and played."""
    # SciPy and Matplotlib take seconds to import, which a sweep's start need not wait for.
    from frugalrl.tools.reports import figures, grouping, page, playing, ranking, reading, tables

    runs, problems = reading.read_all(folders)
    tasks, repeats = grouping.by_task(runs)
    files.make_folder(out, "--out")
    runs = [run for task in tasks for setting in task.settings for run in setting.runs]
    if episodes:
        problems += playing.play_best_models(runs, episodes, at_once)
    sections: list[page.Section] = []
    for task in tasks:
        prefix = f"{len(sections) + 1}-{files.safe_name(task.env_id)}-" if tasks[1:] else ""
        pictures = figures.draw_all(task)
        for picture in pictures:
            files.write(out / f"{prefix}{picture.name}.png", picture.png)
        sections.append(page.Section(task, ranking.rank(task), pictures))
    files.write(out / "results.csv", tables.as_csv([(s.task, s.ranking) for s in sections]))
    files.write(out / "report.html", page.render(folders, sections, problems + repeats))
    for note in problems + repeats:
        warn(note)
    for section in sections:
        say(tables.for_terminal(section.task, section.ranking))
    say(f"Report: {out / 'report.html'}")
    return not problems
