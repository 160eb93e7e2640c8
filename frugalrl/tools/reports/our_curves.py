"""The learning curves of docs/results.md, which a report can draw beside a user's runs."""

import json
from collections.abc import Collection
from pathlib import Path

import numpy as np

from frugalrl.tools.reports import reading
from frugalrl.tools.reports.baselines import Baseline

FOLDER = Path(__file__).with_name("curves")  # benchmarks/keep_curves.py writes it


def read(env_ids: Collection[str] | None = None) -> list[reading.Record]:
    """A run for each seed of each script on these tasks, or on all."""
    runs = []
    for path in sorted(FOLDER.glob("*.json")):
        kept = json.loads(path.read_text("utf-8"))
        if env_ids is not None and kept["env_id"] not in env_ids:
            continue
        for seed, points in kept["seeds"].items():
            settings = {"env_id": kept["env_id"], "seed": int(seed)}
            curve = Baseline(f"FrugalRL {kept['name']}", settings, np.array(points, float), True)
            runs.append(reading.as_record(Path(path.name), curve))
    return runs
