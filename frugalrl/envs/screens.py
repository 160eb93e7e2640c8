"""Resizing and stacking the pictures of a Gymnasium environment."""

import gymnasium as gym
import numpy as np
from PIL import Image

from frugalrl.errors import UsageError


def is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3)


def height_and_width(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[1:] if _has_channels_first(shape) else shape[:2]


def wrap(env: gym.Env, size: tuple[int, int] | None, stack: int | None) -> gym.Env:
    """Pictures keep their dtype. Their channels go last, after the stack if there is one."""
    space = env.observation_space
    if not (isinstance(space, gym.spaces.Box) and is_picture(space.shape)):
        env.close()
        raise UsageError(
            f"{'--frame-size' if size else '--frame-stack'} needs pictures, but this "
            f"environment's observations have the shape {space.shape}"
        )

    def convert(picture: np.ndarray) -> np.ndarray:
        picture = np.asarray(picture, space.dtype)
        picture = np.moveaxis(picture, 0, -1) if _has_channels_first(picture.shape) else picture
        return _resized(picture, size) if size else picture.copy()  # the screen may be drawn over

    shape = convert(np.zeros(space.shape)).shape
    low, high = (np.full(shape, bound) for bound in (space.low.min(), space.high.max()))
    converted = gym.spaces.Box(low, high, dtype=low.dtype.type)
    env = gym.wrappers.TransformObservation(env, convert, converted)
    return gym.wrappers.FrameStackObservation(env, stack) if stack else env


def _has_channels_first(shape: tuple[int, ...]) -> bool:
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
