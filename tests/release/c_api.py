"""What `anekit.h` declares, and the options that the C library and the provider take by name."""

import ctypes
import re
import sys

from build import Build


def facts(build: Build) -> set[str]:
    header = build.source / "crates/c/include/anekit.h"
    if not header.exists():
        return set()
    return declarations(header.read_text()) | library_options(build) | provider_options(build)


def declarations(header: str) -> set[str]:
    """A struct is one fact, since programs hold arrays of them, and so not even a field may be added."""
    code = re.sub(r"//.*", "", header)
    constants = re.findall(r"^#define (\w+) (\d+)$", code, re.MULTILINE)
    code = re.sub(r'^#.*|^extern "C" \{$|^\} *$', "", code, flags=re.MULTILINE)
    statements = re.findall(r"(?:[^{;]|\{[^}]*\})+;", code)
    return {f"{name} is {value}" for name, value in constants} | {
        " ".join(text.split()) for text in statements
    }


def library_options(build: Build) -> set[str]:
    library = ctypes.CDLL(str(build.source / "target/debug/libanekit.so"))
    library.anekit_last_error.restype = ctypes.c_char_p
    options = ctypes.c_void_p()
    library.anekit_options_new(ctypes.byref(options))
    library.anekit_options_set(options, b"", b"")
    library.anekit_options_free(options)
    names = library.anekit_last_error().decode().split("use one of ")[1].split(", ")
    return {f"anekit_options_set: takes {name}" for name in names}


def provider_options(build: Build) -> set[str]:
    sys.path.insert(0, str(build.source / "python"))
    from anekit import onnxruntime

    found = {f"anekit.onnxruntime.{name}: exists" for name in onnxruntime.__all__}
    return found | {
        f"{onnxruntime.get_ep_name()}: takes {name}" for name in onnxruntime.Settings.__annotations__
    }
