"""The steps of a report, and the files that it writes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from frugalrl.errors import warn
from frugalrl.logs.terminal import say
from frugalrl.storage import files
from frugalrl.tools.reports import (
    Wishes,
    comparing,
    figures,
    figures_over_tasks,
    fonts,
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
        problems += playing.play_best_models(runs, wishes)

    ranked = [(task, ranking.rank(task)) for task in tasks]
    comparison, remarks = comparing.compare(ranked, wishes.scales, wishes.published_scores)
    with fonts.covering(_names(tasks, wishes), notes):
        sections = [page.Section(task, order, figures.draw_all(task)) for task, order in ranked]
        over_tasks = figures_over_tasks.draw_all(comparison) if comparison else []

    contents = _table_files("results", tables.as_records(ranked), tables.for_paper(ranked))
    for number, section in enumerate(sections, 1):
        prefix = f"{number}-{files.safe_name(section.task.env_id)}-" if tasks[1:] else ""
        contents |= _picture_files(prefix, section.pictures)
    overview = None
    if comparison:
        overview = page.Overview(comparison, over_tasks)
        table = tables.of_aggregates(comparison)
        contents |= _table_files("aggregate", tables.aggregate_records(comparison), table)
        contents |= _picture_files("", over_tasks)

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


def _names(tasks: Sequence[grouping.Task], wishes: Wishes) -> Iterator[str]:
    """All text in the figures that comes from the user."""
    yield from wishes.published_scores
    for task in tasks:
        yield from (task.name, task.label_title)
        for setting in task.settings:
            yield from (setting.label, setting.method)
            yield from (phase for run in setting.runs for phase in run.seconds)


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
