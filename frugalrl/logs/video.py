"""Films of episodes, made without a display."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np


@contextmanager
def filming(path: Path, render: Callable[[], np.ndarray]) -> Iterator[Callable[[], None]]:
    """Yields a function that adds the present picture to an MP4 file."""
    import av  # large, so only when asked for

    path.parent.mkdir(exist_ok=True)
    height, width, _ = render().shape
    with av.open(str(path.resolve()), "w") as container:
        width, height = width + width % 2, height + height % 2  # H.264 needs even
        stream = container.add_stream("h264", rate=30, width=width, height=height)

        def film() -> None:
            picture = av.VideoFrame.from_ndarray(render().astype(np.uint8), format="rgb24")
            container.mux(stream.encode(picture))

        yield film
        container.mux(stream.encode())  # what the encoder still holds
