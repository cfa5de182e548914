"""Loads libclient, and declares the calls that the package makes."""

import contextlib
import ctypes
import functools
import json
import os
import shutil
from ctypes import POINTER, c_char, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._types import LatentError

SONAME = "liblatent-client.so.1"


class Error(ctypes.Structure):
    _fields_ = [("number", c_int), ("code", c_char * 32), ("message", c_char * 512)]


class Options(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("socket_path", c_char_p),
        ("timeout_ms", c_int32),
        ("spin_us", c_uint32),
        ("tenant", c_char_p),
    ]


_OUT, _ERROR = POINTER(c_void_p), POINTER(Error)

# Each call's result and arguments. The library's objects, and memory that must be freed, are void pointers.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "latent_connect": (c_int, POINTER(Options), _OUT, _ERROR),
    "latent_reconnect": (c_int, c_void_p, _ERROR),
    "latent_close": (None, c_void_p),
    "latent_fd": (c_int, c_void_p),
    "latent_dispatch": (c_int, c_void_p, _ERROR),
    "latent_submit": (c_int, c_void_p, c_void_p, c_void_p, c_void_p, POINTER(c_uint64), _ERROR),
    "latent_cancel": (None, c_void_p, c_uint64),
    "latent_tokenize": (c_int, c_void_p, c_void_p, POINTER(POINTER(c_int32)), POINTER(c_size_t), _ERROR),
    "latent_get_status": (c_int, c_void_p, _OUT, _ERROR),
    "latent_status_to_json": (c_void_p, c_void_p),
    "latent_request_from_json": (c_int, c_char_p, c_size_t, _OUT, _ERROR),
    "latent_request_set_conversation": (None, c_void_p, c_void_p),
    "latent_request_free": (None, c_void_p),
    "latent_event_log_new": (c_void_p,),
    "latent_event_log_take": (c_void_p, c_void_p),
    "latent_event_log_free": (None, c_void_p),
    "latent_conversation_new": (c_void_p, c_void_p),
    "latent_conversation_free": (None, c_void_p),
    "latent_conversation_length": (c_size_t, c_void_p),
    "latent_conversation_to_json": (c_void_p, c_void_p),
    "latent_conversation_truncate": (c_int, c_void_p, c_size_t, _ERROR),
    "latent_conversation_set_system": (c_int, c_void_p, c_char_p, c_size_t, _ERROR),
    "latent_conversation_save": (c_int, c_void_p, _OUT, POINTER(c_size_t), _ERROR),
    "latent_conversation_load": (c_int, c_void_p, c_char_p, c_size_t, _OUT, _ERROR),
}


free = ctypes.CDLL(None).free
free.restype, free.argtypes = None, [c_void_p]


def _open() -> ctypes.CDLL:
    if path := os.environ.get("LATENT_LIBRARY"):
        return ctypes.CDLL(path)
    if program := shutil.which("latent"):  # a build folder or a private prefix, which the loader does not search
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(Path(program).resolve().parents[1] / "lib" / SONAME))
    return ctypes.CDLL(SONAME)


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = _open()
        for name, (result, *arguments) in PROTOTYPES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except OSError as error:
        raise LatentError("system", f"{error}; install latentd, or set LATENT_LIBRARY to {SONAME}'s path") from None
    except AttributeError as error:
        raise LatentError("version_mismatch", f"libclient is older than this package: {error}") from None
    return loaded


def call(function: Any, *arguments: object) -> None:
    """Makes a call whose last parameter is a latent_error, and raises its failure."""
    error = Error()
    if function(*arguments, error) < 0:
        raise LatentError(error.code.decode(), error.message.decode(errors="replace"))


def allocated(pointer: int | None) -> int:
    if pointer is None:
        raise MemoryError
    return pointer


def take_json(pointer: int | None) -> Any:
    """Reads and frees a text that the library returned."""
    try:
        return json.loads(ctypes.string_at(allocated(pointer)))
    finally:
        free(pointer)
