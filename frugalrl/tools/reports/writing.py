"""The steps of a report, and the files that it writes."""

from collections.abc import Sequence
from pathlib import Path

from frugalrl.errors import warn
from frugalrl.logs.terminal import say
from frugalrl.storage import files
from frugalrl.tools.reports import (
    Wishes,
    comparing,
    figures,
    figures_over_tasks,
    formats,
    grouping,
    our_curves,
    own_files,
    page,
    playing,
    ranking,
    reading,
    tables,
)
from frugalrl.tools.reports.drawing import Picture


def write(folders: Sequence[Path], out: Path, wishes: Wishes) -> bool:
    runs, problems, notes = reading.read_all(folders, wishes.tasks_of_baselines)
    if wishes.with_ours:
        for env_id in sorted({run.config["settings"]["env_id"].strip() for run in runs}):
            runs += (ours := our_curves.read([env_id]))
            if not ours:
                notes.append(f"FrugalRL has no curves of its own for {env_id}")
    tasks, repeats = grouping.by_task(runs)
    tasks = grouping.renamed(tasks, wishes.labels)
    files.make_folder(out, "--out")
    runs = [run for task in tasks for setting in task.settings for run in setting.runs]
    runs = [run for run in runs if run.state != "missing"]
    if wishes.episodes:
        problems += playing.play_best_models(runs, wishes.episodes, wishes.at_once)

    sections: list[page.Section] = []
    contents: dict[str, bytes] = {}
    for number, task in enumerate(tasks, 1):
        sections.append(page.Section(task, ranking.rank(task), figures.draw_all(task)))
        prefix = f"{number}-{files.safe_name(task.env_id)}-" if tasks[1:] else ""
        contents |= _picture_files(prefix, sections[-1].pictures)
    ranked = [(section.task, section.ranking) for section in sections]
    contents |= _table_files("results", tables.as_records(ranked), tables.for_paper(ranked))

    comparison, remarks = comparing.compare(ranked, wishes.scales, wishes.published_scores)
    overview = None
    if comparison:
        overview = page.Overview(comparison, figures_over_tasks.draw_all(comparison))
        contents |= _picture_files("", overview.pictures)
        table = tables.of_aggregates(comparison)
        contents |= _table_files("aggregate", tables.aggregate_records(comparison), table)

    notes = problems + notes + repeats + remarks
    contents["report.html"] = page.render(folders, overview, sections, notes)
    for note in notes:
        warn(note)
    for task, of_task in ranked:
        say(formats.for_terminal(tables.of_task(task, of_task)))
    if comparison:
        say(formats.for_terminal(tables.of_aggregates(comparison)))
    own_files.renew(out, contents)
    say(f"Report: {out / 'report.html'}")
    return not problems


def _picture_files(prefix: str, pictures: Sequence[Picture]) -> dict[str, bytes]:
    as_png = {f"{prefix}{picture.name}.png": picture.png for picture in pictures}
    return as_png | {f"{prefix}{picture.name}.pdf": picture.pdf for picture in pictures}


def _table_files(
    stem: str, records: list[formats.Record], table: formats.Table
) -> dict[str, bytes]:
    texts = {
        ".csv": formats.as_csv(records),
        ".tex": formats.as_latex(table),
        ".md": formats.as_markdown(table),
    }
    return {stem + suffix: text.encode(errors="replace") for suffix, text in texts.items()}
