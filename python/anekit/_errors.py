"""The exceptions."""


class Error(Exception):
    """Anything that anekit reports. The message names the cause and the way out."""

    __module__ = "anekit"


class InputError(Error, ValueError):
    """An argument, a file or a model cannot be used."""

    __module__ = "anekit"


class DeviceError(Error, RuntimeError):
    """The device, the network or the operating system failed."""

    __module__ = "anekit"
