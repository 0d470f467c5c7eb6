"""Which parts of an observation are pictures, and how large ones are made smaller."""

from collections.abc import Sequence
from typing import Any

import numpy as np

#: A smaller grid of bytes, such as a board, is taken as numbers.
_SHORTEST_SIDE = 32


def sides_of(shape: Sequence[int]) -> tuple[int, int]:
    """The axes of height and width, from the end, in one picture: grey, or with its channels first or last."""
    return (-3, -2) if len(shape) == 3 and shape[-1] < shape[-3] else (-2, -1)


def is_grid(shape: Sequence[int], kind: Any) -> bool:
    """Whether it is a picture, or a board of bytes. All its cells share one scale."""
    return (kind == np.uint8 and len(shape) > 1) or is_picture(shape, kind)


def is_picture(shape: Sequence[int], kind: Any = np.uint8) -> bool:
    """A picture is bytes; or a depth map, which is float32 of (height, width, 1)."""
    is_bytes = kind == np.uint8 and len(shape) in (2, 3)
    is_depth = kind == np.float32 and tuple(shape[2:]) == (1,)
    return (is_bytes or is_depth) and min(shape[axis] for axis in sides_of(shape)) >= _SHORTEST_SIDE


def factor_for(shape: Sequence[int], size: int) -> int:
    """The largest whole number to divide the sides by that leaves the shorter at least `size`."""
    return max(min(shape[axis] for axis in sides_of(shape)) // size, 1)


def shrunk(pictures: np.ndarray, factor: int) -> np.ndarray:
    """(N, ...) with each square of pixels as its mean. Those left over at the edges are dropped."""
    if factor == 1:
        return pictures
    is_depth = pictures.dtype.kind == "f"
    sum_type = np.float32 if is_depth else np.uint16 if factor <= 16 else np.uint32
    sums = pictures
    for axis in sides_of(pictures.shape[1:]):
        lines, count = np.moveaxis(sums, axis, 0), sums.shape[axis] // factor
        total: np.ndarray = lines[: count * factor : factor].astype(sum_type)
        for offset in range(1, factor):
            total += lines[offset : count * factor : factor]
        sums = np.moveaxis(total, 0, axis)
    area = factor**2
    return np.ascontiguousarray(sums / area if is_depth else (sums + area // 2) // area, pictures.dtype)


def within(values: np.ndarray, size: int) -> np.ndarray:
    """(N, ...) shrunk for that size if they are pictures."""
    return shrunk(values, factor_for(values.shape[1:], size)) if is_picture(values.shape[1:], values.dtype) else values
