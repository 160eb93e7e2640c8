"""Compare runs: one self-contained report.html, figures as PNG and PDF, and tables for a paper.

    python report.py sweeps/lr --out reports/lr

Any run or sweep folders will do, finished or not, and TensorBoard folders of CleanRL and
Stable-Baselines3. More is in docs/reports.md.
"""

import argparse
import sys
from pathlib import Path

from frugalrl.cli.exits import exit_statuses
from frugalrl.storage import files
from frugalrl.tools import reports
from frugalrl.tools.options import at_least


def report(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("folders", type=files.typed_path, nargs="+", help="runs, or folders that hold runs")
    add("--out", type=files.typed_path, default=Path("report"), help="by default report/")
    add("--jobs", type=at_least(1), metavar="N", help="the most evaluations at once")
    add("--env-kwargs", nargs="+", default=[], metavar="KEY=VALUE", help="the runs' credentials")
    reports.add_options(parser)
    options = parser.parse_intermixed_args(argv)
    wishes = reports.read_wishes(options, typed=options.env_kwargs)
    return int(not reports.write(options.folders, options.out, wishes))


if __name__ == "__main__":
    with exit_statuses():
        sys.exit(report(sys.argv[1:]))
