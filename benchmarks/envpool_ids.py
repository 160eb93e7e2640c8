"""Makes every id of envpool, and takes ten steps through our interface.

    python benchmarks/envpool_ids.py [FAMILY ...]

Each id must work, or be refused with a reason. The ids run in child processes, so that a crash is
counted and is not the end. The exit status is 1 if any id failed or crashed.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from frugalrl import UsageError, make_envs
from frugalrl.envs import families
from frugalrl.envs.request import ActionKind

NUM_ENVS, STEPS = 2, 10
IDS_A_CHILD, SECONDS_AN_ID = 50, 60
OUTCOMES = ("works", "refused", "failed", "crashed")


def play(env_id: str, actions: ActionKind) -> str:
    """Returns the kind of its actions."""
    rng = np.random.default_rng(0)
    with make_envs(
        env_id, NUM_ENVS, 0, backend="envpool", actions=actions, structured=True
    ) as envs:
        spec = envs.describe()
        for _ in range(STEPS):
            spec.layout.inputs(envs.step(envs.random_actions(rng)).next_obs)
        kind = "choices" if actions == "choices" else "discrete" if spec.choices else "continuous"
        return kind if spec.layout.mask(envs.obs) is True else f"{kind}, masked"


def try_id(env_id: str) -> tuple[str, str]:
    try:
        try:
            return "works", play(env_id, "either")
        except UsageError as error:
            if "combinations" not in str(error):
                raise
            return "works", play(env_id, "choices")
    except UsageError as error:
        return "refused", str(error).replace(env_id, "ID")
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"


def child(results: str, ids: list[str]) -> None:
    with open(results, "a", buffering=1) as file:
        for env_id in ids:
            print(json.dumps(try_id(env_id)), file=file)


def try_ids(ids: list[str]) -> list[tuple[str, str]]:
    """The results of as many of the first ids as one child gets through."""
    with tempfile.TemporaryDirectory() as folder:  # ViZDoom writes to the working folder
        results = Path(folder, "results")
        results.touch()
        command = [sys.executable, str(Path(__file__).resolve()), "--child", str(results), *ids]
        try:
            limit = SECONDS_AN_ID * (1 + len(ids) / 10)
            ended = subprocess.run(command, cwd=folder, capture_output=True, timeout=limit)
            cause = ended.returncode and f"exit status {ended.returncode}: {ended.stderr[-200:]!r}"
        except subprocess.TimeoutExpired:
            cause = "no answer"
        found = [tuple(json.loads(line)) for line in results.read_text().splitlines()]
    if cause:  # after the last id, it is that id's crash
        found[min(len(found), len(ids) - 1) :] = [("crashed", str(cause))]
    return found


def main(names: list[str]) -> None:
    reasons: dict[str, list[str]] = defaultdict(list)
    total = Counter[str]()
    print("| Family | Ids | Work | Refused | Failed | Crashed | Actions |\n" + "|---" * 7 + "|")
    for family in names or families.FAMILIES:
        try:
            ids = families.family_ids(family)
        except (ImportError, OSError) as error:
            print(f"| {family} | {families.missing_library('ID', family, error)} |")
            continue
        results: list[tuple[str, str]] = []
        while len(results) < len(ids):
            results += try_ids(ids[len(results) :][:IDS_A_CHILD])
        counts = Counter(outcome for outcome, _ in results)
        total += counts
        kinds = Counter(detail for outcome, detail in results if outcome == "works")
        actions = "; ".join(f"{count} {kind}" for kind, count in kinds.most_common())
        cells = [family, len(ids), *(counts[outcome] for outcome in OUTCOMES), actions]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        for env_id, (outcome, detail) in zip(ids, results, strict=True):
            if outcome != "works":
                reason = re.sub(r"\s+", " ", detail)
                reasons[f"{family}, {outcome}: {reason}"].append(env_id)
    print(f"| All | {total.total()} |", " | ".join(str(total[name]) for name in OUTCOMES), "| |\n")
    for reason, ids in reasons.items():
        print(f"- {reason} ({len(ids)}, such as {ids[0]})")
    sys.exit(1 if total["failed"] or total["crashed"] else 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(sys.argv[2], sys.argv[3:])
    else:
        main(sys.argv[1:])
