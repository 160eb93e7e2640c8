"""Films of episodes, made without a display."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from frugalrl.envs import Envs
from frugalrl.errors import UsageError


def check_rendering(envs: Envs) -> None:
    """Fail at the start, not at the first evaluation."""
    try:
        with envs.remake(1, 0, render=True) as filmed:
            shape = filmed.render().shape
    except Exception as error:  # each environment fails in its own way
        raise UsageError(f"--capture-video: the environment cannot render: {error}") from error
    if len(shape) != 3 or shape[2] != 3:
        raise UsageError('--capture-video: render_mode="rgb_array" must give an RGB picture')


@contextmanager
def filming(path: Path, envs: Envs) -> Iterator[Callable[[], None]]:
    """Yields a function that adds the first environment's present picture to an MP4 file."""
    import av  # large, so only when asked for

    path.parent.mkdir(exist_ok=True)
    height, width, _ = envs.render().shape
    with av.open(str(path.resolve()), "w") as container:
        width, height = width + width % 2, height + height % 2  # H.264 needs even
        stream = container.add_stream("h264", rate=30, width=width, height=height)

        def film() -> None:
            picture = av.VideoFrame.from_ndarray(envs.render().astype(np.uint8), format="rgb24")
            container.mux(stream.encode(picture))

        yield film
        container.mux(stream.encode())  # what the encoder still holds
