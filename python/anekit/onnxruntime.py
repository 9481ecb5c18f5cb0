"""anekit as an execution provider of ONNX Runtime, which is only imported when it is needed."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from . import _native
from ._errors import InputError
from ._options import DeviceOptions

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

__all__ = ["Settings", "get_ep_name", "get_library_path", "session_options"]

_OLDEST = (1, 24)
_REGISTERING = threading.Lock()


class Settings(DeviceOptions, total=False):
    """All but `exclude_ops` are those of `anekit.Options`."""

    exclude_ops: str | Sequence[str]
    """The ops that ONNX Runtime is to keep, such as `["Softmax"]`."""


def get_ep_name() -> str:
    """The provider's name, as ONNX Runtime lists it."""
    return _native.PROVIDER_NAME


def get_library_path() -> str:
    """The plugin's file, for `onnxruntime.register_execution_provider_library`. Only Python can load it."""
    return _native.__file__


def session_options(
    options: "SessionOptions | None" = None, /, **settings: Unpack[Settings]
) -> "SessionOptions":
    """Options for an `InferenceSession` that runs on anekit: new ones, or those that are given.

    Give the session no `providers`, since those would replace this one.
    """
    texts = {name: _text(value) for name, value in settings.items() if value is not None}
    for name, text in texts.items():
        _native.check_provider_option(name, text)
    onnxruntime = _import_onnxruntime()
    if options is None:
        options = onnxruntime.SessionOptions()
    if not isinstance(options, onnxruntime.SessionOptions):
        raise TypeError(
            'the one positional argument is a `SessionOptions`; name each setting, as in `device="sim"`'
        )
    options.add_provider_for_devices(_devices(onnxruntime), texts)
    return options


def _text(value: object) -> str:
    if isinstance(value, list | tuple | set | frozenset):
        return ",".join(map(str, value))
    return str(value)


def _import_onnxruntime() -> Any:
    advice = "install it with `pip install --upgrade onnxruntime`"
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise InputError(f"the provider needs ONNX Runtime; {advice}") from error
    version = onnxruntime.__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise InputError(
            f"the provider needs ONNX Runtime {oldest} or later, and this is {version}; {advice}"
        )
    return onnxruntime


def _devices(onnxruntime: Any) -> list[Any]:
    """Registers the plugin, unless that has been done."""

    def ours() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == get_ep_name()]

    with _REGISTERING:
        if not ours():
            onnxruntime.register_execution_provider_library(get_ep_name(), get_library_path())
        return ours()[:1]
