"""One game of a run's best model, as a GIF for the docs.

python benchmarks/film.py runs/NAME docs/images/montezuma.gif
"""

import argparse
import json
import subprocess
import sys
from collections import deque
from pathlib import Path

import av
import numpy as np
from harness import ROOT
from PIL import Image


def film(run: Path, target: Path, colours: int, last_steps: int | None = None) -> None:
    script = ROOT / json.loads((run / "config.json").read_text())["script"]
    flags = "--evaluate", str(run), "--eval-episodes", "1", "--capture-video"
    subprocess.run([sys.executable, str(script), *flags], check=True)
    newest = max(run.glob("videos/*.mp4"), key=lambda path: path.stat().st_mtime)
    with av.open(str(newest)) as video:
        pictures = [frame.to_image() for frame in deque(video.decode(video=0), last_steps)]
    # One palette for all, so that the background takes no room.
    samples = Image.fromarray(np.concatenate([np.asarray(picture) for picture in pictures[::50]]))
    palette = samples.quantize(colours, Image.Quantize.MAXCOVERAGE)
    first, *rest = (picture.quantize(palette=palette, dither=0) for picture in pictures)
    first.save(target, save_all=True, append_images=rest, duration=40, loop=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--colours", type=int, default=16)
    parser.add_argument("--last-steps", type=int, help="by default the whole game")
    options = parser.parse_args()
    film(options.run, options.target, options.colours, options.last_steps)
