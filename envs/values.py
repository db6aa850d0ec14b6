"""Casting what an env returns to arrays. Anything that plainly is a number or a picture is accepted."""

import decimal
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from oribi.errors import OribiError

LARGEST_FLOAT = np.finfo(np.float32).max
_LARGEST_SCALAR = float(LARGEST_FLOAT)
_CHANNELS = (1, 3, 4)
_ROUNDING = 0.01  # by which a float picture may stray from its range


def as_numbers(value: Any, path: str) -> np.ndarray:
    """The value as an array of booleans, integers or floats. `path` names the value in an error message."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    try:
        array = np.asarray(_off_its_device(value))
        if array.dtype == object:  # as in a row of a table whose other columns hold text
            array = np.array(_plain(array.tolist()))
    except ValueError:
        raise OribiError(f"{path} is ragged: {reprlib.repr(value)}.") from None
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # such as bfloat16
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise OribiError(f"{path} is {reprlib.repr(value)}, but it must be made of numbers.")
    return array


def _off_its_device(value: Any) -> Any:
    """NumPy cannot read a PyTorch tensor that tracks gradients or lies on a GPU."""
    return value.detach().cpu() if hasattr(value, "detach") else value


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    is_real = isinstance(value, numbers.Real | decimal.Decimal)
    return float(value) if is_real else value


def encode_scalar(value: Any, name: str) -> float:
    """A reward or a flag as a finite Python number. It may be given as an array of one element."""
    if not isinstance(value, (float, int)):
        array = as_numbers(list(value.values()) if isinstance(value, Mapping) else value, name)
        if array.size != 1 or isinstance(value, Mapping):
            raise OribiError(
                f"{name} is {reprlib.repr(value)}, but it must be a single number. Several objectives need a wrapper "
                "that sums them, and several players need PettingZoo's parallel API."
            )
        value = array.item()
    if not abs(value) <= _LARGEST_SCALAR:  # This also catches NaN.
        raise OribiError(f"{name} is {value}, but it must be finite.")
    return value


def as_picture(value: Any) -> np.ndarray:
    """A uint8 array `[H, W, 3]`, from grey or colour pixels in 0..255 or 0..1, with channels at either end."""
    if isinstance(value, list | tuple) and value and np.ndim(value[-1]) == 3:
        value = value[-1]  # the newest of several frames
    if hasattr(value, "convert"):  # One of Pillow's images may hold indices into a palette.
        value = value.convert("RGB")
    pixels = as_numbers(value, "the picture")
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and len(pixels) in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.size:
        raise OribiError(f"the picture has shape {pixels.shape}.")
    if pixels.dtype != np.uint8:
        if not (pixels.min() >= -_ROUNDING and pixels.max() <= 255 + _ROUNDING):
            raise OribiError(f"the picture has values from {pixels.min():g} to {pixels.max():g}.")
        are_shares = pixels.dtype.kind in "bf" and pixels.max() <= 1 + _ROUNDING
        pixels = np.rint(pixels * (255.0 if are_shares else 1.0)).clip(0, 255).astype(np.uint8)
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]
