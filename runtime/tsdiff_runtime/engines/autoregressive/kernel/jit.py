"""The decorators that compile the kernel, and the cache of its machine code."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from tsdiff_runtime.device.cache import CacheEntry
from tsdiff_runtime.engines.autoregressive.kernel.layout import COARSE_SPANS
from tsdiff_runtime.progress import log

Compiled = TypeVar("Compiled", bound=Callable[..., Any])

# Without Numba's allocator, `_nrt`, passing an array does not update a reference count that threads share.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
INNER_OPTIONS: dict[str, Any] = OPTIONS | {"no_cpython_wrapper": True}


def compile_function(function: Compiled) -> Compiled:
    """Compile a function that only other compiled functions call."""
    return cast(Compiled, numba.njit(function, **INNER_OPTIONS))


def compile_inline(function: Compiled) -> Compiled:
    """As `compile_function`, for one that is short or takes tuples of arrays, which are slow to pass."""
    return cast(Compiled, numba.njit(function, forceinline=True, **INNER_OPTIONS))


def compile_entry_point(function: Compiled) -> Compiled:
    """Compile, or load from the cache, a function that Python calls. It releases the GIL."""
    dispatcher: Any = numba.njit(function, nogil=True, **OPTIONS)
    dispatcher._cache = KernelCache(dispatcher.__name__)
    return cast(Compiled, dispatcher)


class KernelCache(NullCache):
    """Stores an entry point's machine code beside the TensorRT engines.

    Numba's own cache, `cache=True`, misses a change to a function in another file, does not read a directory
    that it cannot write, and sets up the whole compiler before it loads anything.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._path: Path | None = None

    @property
    def cache_path(self) -> Path | None:
        """The file that was loaded or saved. Numba reports it as the entry point's `stats.cache_path`."""
        return self._path

    def load_overload(self, signature: Any, target_context: Any) -> CompileResult | None:
        entry = self._get_entry(signature, target_context)
        if content := entry.read():
            self._path = entry.path
            return CompileResult._rebuild(target_context, *pickle.loads(content))
        log.info("Compiling the decoder for this processor. The result is cached.")
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        entry = self._get_entry(signature, result.target_context)
        self._path = entry.path if entry.write(serialize.dumps(result._reduce())) else None

    def _get_entry(self, signature: Any, target_context: Any) -> CacheEntry:
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        code = hashlib.sha256(sources).hexdigest(), COARSE_SPANS, tuple(map(str, signature))
        platform = numba.__version__, sys.implementation.cache_tag, target_context.codegen().magic_tuple()
        return CacheEntry(f"{self._name}.kernel", *code, *platform)
