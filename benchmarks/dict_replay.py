"""The replay of a 64x64 colour picture and a vector: its plan for 1M, and its measured size.

python benchmarks/dict_replay.py
"""

import subprocess
import tempfile
from pathlib import Path

from harness import print_machine, read_rows, run_script, start_dqn

FLAGS = "--env-id synthetic_envs:Shapes --buffer-size 1000000"
STEPS = 50_000

if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder, "run")
        plan = start_dqn(run_dir, f"{FLAGS} --dry-run", stdout=subprocess.PIPE).communicate()[0]
        print(plan.decode()[plan.decode().index("Environment:") :])
        warm_up = f"--total-timesteps {STEPS} --learning-starts {STEPS} --eval-interval 0"
        run_script("dqn_atari", run_dir, f"{FLAGS} {warm_up}")
        last = read_rows(run_dir, "replay/bytes")[-1]
    each = last["replay/bytes"] / last["replay/size"]
    print(f"Measured over {STEPS:,} steps: {each:,.0f} bytes each, or {each / 1e3:.2f} GB for 1M")
