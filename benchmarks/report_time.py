"""The time of a report over 100 runs of 1M steps, without evaluation.

python benchmarks/report_time.py

One run is trained, and its logs stand for those of 20 settings with 5 seeds each.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import ROOT, print_machine, start_script

FLAGS = (
    "--env-id Pendulum-v1 --env-backend envpool --num-envs 64 --minibatch-size 1024 "
    "--eval-interval 0"
)

if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        trained, runs = Path(scratch, "trained"), Path(scratch, "runs")
        if start_script("ppo_continuous", trained, FLAGS).wait():
            sys.exit("the run failed")
        described = json.loads((trained / "config.json").read_text())
        for number in range(100):
            copy = Path(shutil.copytree(trained, runs / str(number)))
            described["settings"] |= {"update_epochs": 1 + number // 5, "seed": number % 5}
            (copy / "config.json").write_text(json.dumps(described))
        command = [sys.executable, str(ROOT / "report.py"), "runs", "--eval-episodes", "0"]
        started = time.monotonic()
        subprocess.run(command, cwd=scratch, stdout=subprocess.DEVNULL, check=True)
        megabytes = 100 * (trained / "metrics.jsonl").stat().st_size / 1e6
        print(f"100 runs, {megabytes:.0f} MB of logs: {time.monotonic() - started:.1f} s")
