"""Runs a script as its command would, on today's library or the release's. For against_release.py.

python benchmarks/first_step.py NOTE.json SCRIPT.py FLAGS...

The note says when the first round ended, and which files were imported. After that round nothing
of this file is in the way.
"""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

from frugalrl.run.lifecycle import Lifecycle


def note_first_round(note: Path) -> None:
    owner, name = Lifecycle, "end_round"
    method = getattr(owner, name)

    def once(*given: Any, **named: Any) -> None:
        setattr(owner, name, method)
        method(*given, **named)
        files = [sys.modules[key].__file__ for key in sys.modules.keys() & {"frugalrl", "replay"}]
        note.write_text(json.dumps({"first_step_at": time.time(), "files": files}))

    setattr(owner, name, once)


if __name__ == "__main__":
    note_first_round(Path(sys.argv[1]))
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
