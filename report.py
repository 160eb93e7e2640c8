"""Compare runs: one self-contained report.html, figures as PNG and PDF, and tables for a paper.

    python report.py sweeps/lr --out reports/lr

Any run or sweep folders will do, finished or not, and TensorBoard folders of CleanRL and
Stable-Baselines3. More is in docs/sweeps.md.
"""

import argparse
import sys
from pathlib import Path

from frugalrl import files, report
from frugalrl.errors import exit_statuses
from frugalrl.report import at_least


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("folders", type=files.typed_path, nargs="+", help="runs, or folders that hold runs")
    add("--out", type=files.typed_path, default=Path("report"), help="by default report/")
    add("--jobs", type=at_least(1), metavar="N", help="the most evaluations at once")
    add("--env-kwargs", nargs="+", default=[], metavar="KEY=VALUE", help="the runs' credentials")
    report.add_options(parser)
    options = parser.parse_intermixed_args(argv)
    wanted = report.read_options(options, typed=options.env_kwargs)
    return int(not report.make(options.folders, options.out, wanted))


if __name__ == "__main__":
    with exit_statuses():
        sys.exit(main(sys.argv[1:]))
