"""Settings of the whole process. The command line may choose them, but a library may not."""

import atexit
import ctypes
import gc
import os
import platform

# glibc's numbers for M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, each with its bytes.
_MALLOC_OPTIONS = {-1: 1 << 30, -2: 64 << 20, -3: 32 << 20}


def tune_process() -> None:
    """Must come before NumPy is imported, which is when OpenBLAS reads the environment."""
    # Importing, tracing and drawing make millions of objects, and few that die in cycles.
    gc.set_threshold(2_000_000)
    atexit.register(gc.freeze)
    # Shards already share out the cores, and OpenBLAS's idle threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if platform.libc_ver()[0] == "glibc":
        _reuse_freed_memory()


def _reuse_freed_memory() -> None:
    """Memory that goes back to the system costs each shard a page fault for every 4 kB of it."""
    for option, size in _MALLOC_OPTIONS.items():
        ctypes.CDLL(None).mallopt(option, size)
