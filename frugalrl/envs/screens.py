"""Resizing and stacking pictures."""

import numpy as np
from PIL import Image


def is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3)


def height_and_width(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[1:] if has_channels_first(shape) else shape[:2]


class Frames:
    """Resizes and stacks one picture. It keeps its dtype, and its channels go last."""

    def __init__(
        self, size: tuple[int, int] | None, stack: int | None, channels_first: bool
    ) -> None:
        self._size, self.stack, self._channels_first = size, stack, channels_first

    @property
    def shape(self) -> tuple[int, ...]:
        return self.obs.shape[1:]

    def start(self, screens: np.ndarray) -> np.ndarray:
        """The first observations of new games."""
        self.obs = self._filled(screens)
        return self.obs

    def advance(self, screens: np.ndarray) -> np.ndarray:
        frames = self._converted(screens)
        if self.stack:
            frames = np.concatenate([self.obs[:, 1:], frames[:, None]], axis=1)
        self.obs = frames
        return self.obs

    def reset(self, screens: np.ndarray, game_over: np.ndarray) -> np.ndarray:
        if game_over.any():
            self.obs = self.obs.copy()
            self.obs[game_over] = self._filled(screens[game_over])
        return self.obs

    def _filled(self, screens: np.ndarray) -> np.ndarray:
        frames = self._converted(screens)
        return frames[:, None].repeat(self.stack, axis=1) if self.stack else frames

    def _converted(self, screens: np.ndarray) -> np.ndarray:
        screens = np.moveaxis(screens, 1, -1) if self._channels_first else screens
        if self._size:
            return np.stack([_resized(screen, self._size) for screen in screens])
        return np.ascontiguousarray(screens)


def has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] == min(shape) < shape[2]


def _resized(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Each new pixel is the mean of those that it covers, so that small things do not vanish."""
    if picture.ndim == 3:
        return np.stack([_resized(channel, size) for channel in np.moveaxis(picture, -1, 0)], -1)
    image = Image.fromarray(picture if picture.dtype == np.uint8 else picture.astype(np.float32))
    resized = np.asarray(image.resize(size[::-1], Image.Resampling.BOX))
    if picture.dtype.kind == "i" or picture.dtype.kind == "u" != resized.dtype.kind:
        resized = resized.round()
    return resized.astype(picture.dtype)
