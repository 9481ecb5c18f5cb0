"""The exceptions, and the one warning."""

import warnings
from collections.abc import Iterable


class Error(Exception):
    """Anything that anekit reports. The message names the cause and the way out."""

    __module__ = "anekit"


class InputError(Error, ValueError):
    """An argument, a file or a model cannot be used."""

    __module__ = "anekit"


class DeviceError(Error, RuntimeError):
    """The device, the network or the operating system failed."""

    __module__ = "anekit"


class AccuracyWarning(RuntimeWarning):
    """The engine's answer is not the CPU's. The message names the layer and the way out."""

    __module__ = "anekit"


def warn_of(messages: Iterable[str]) -> None:
    """Warns at the line that called the caller."""
    for message in dict.fromkeys(messages):
        warnings.warn(message, AccuracyWarning, stacklevel=3)
