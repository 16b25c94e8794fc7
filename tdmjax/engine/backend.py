"""Compiling and calling numerical code: precision, devices, batch sizes and compiler flags."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax

from tdmjax.engine.cache import cached
from tdmjax.errors import InputError
from tdmjax.pk.case import Steps
from tdmjax.pk.simulate import STRIDE

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # The first pass would remove each `fusion_barrier`, and the second aborts on one. The third
    # would hand small loops to other threads, though shards already keep every core busy.
    "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting,"
    "cpu-parallel-task-assigner",
    # Reusing buffers keeps a batch in the cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# For a small batch compiling is the larger cost, which these halve. The program runs slower.
_QUICK_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1} | (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_COMPILED = Counter[str]()
_this_thread = threading.local()


@dataclass(frozen=True)
class Sizing:
    """The sizes of batches on one kind of device.

    Attributes
    ----------
    lanes : how many cases stand side by side. A shard takes the first that it does not overfill.
    steps, step_growth : the least room for steps, and the factor from one grade to the next.
    stride : steps in each turn of a loop over them.
    solver_lanes : the same under differential equations, where each step waits for its slowest.
    """

    lanes: tuple[int, ...]
    steps: int
    step_growth: int
    shard_rows: int
    solver_lanes: tuple[int, int]
    stride: int = 1


# A CPU wants a batch that stays in its cache, and never reads the unused steps. Rows of exactly
# 512 numbers would all fall in the same few sets of that cache. A GPU wants enough cases to fill
# it, and few turns of a loop.
SIZINGS = {
    "cpu": Sizing(
        (136, 520), steps=512, step_growth=16, shard_rows=500_000, solver_lanes=(40, 144)
    ),
    "gpu": Sizing(
        (8192, 81_920),
        steps=256,
        step_growth=8,
        shard_rows=2_000_000,
        solver_lanes=(8192, 81_920),
        stride=8,
    ),
}


@contextmanager
def standard_settings() -> Iterator[None]:
    """JAX's defaults, on this thread and for this block, whatever the user has set.

    The code broadcasts, mixes types, passes NumPy arrays, and marks a failed fit with NaN.
    """
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def find_devices(kind: str) -> list[Any]:
    """The devices that the option `device` asks for.

    If this is JAX's first use, it takes a GPU's memory as it is needed, not three quarters at once.
    """
    chosen = _PREALLOCATE in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        return jax.local_devices(backend=None if kind == "auto" else kind)
    except RuntimeError as error:
        raise InputError(
            f"device: JAX finds no {kind.upper()}. Install the cuda extra and check the driver, "
            "or use --device cpu."
        ) from error
    finally:
        if not chosen:
            os.environ.pop(_PREALLOCATE, None)


def place(arrays: Any, device: Any) -> Any:
    """NumPy arrays moved to `device`, in double precision."""
    with standard_settings(), jax.enable_x64(True):
        return jax.device_put(arrays, device)


def launch(function: Callable[..., Any], device: Any, *arguments: Any, donate: bool = False) -> Any:
    """`function` compiled and run on `device` in double precision. Its results stay there.

    With `donate`, they take over the memory of the first argument, which is then unusable.
    """
    leaves, tree, classes = _flattened(arguments)
    types: Any = tuple((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves)
    stride = SIZINGS[device.platform].stride
    with standard_settings(), jax.enable_x64(True), jax.default_device(device):
        with _timed("compiling"):
            kernel = _kernel(function, device, stride, donate, tree, types, classes)
            program = kernel.program(arguments)
        with _timed("kernels"):
            return jax.block_until_ready(program(*arguments))


def call(function: Callable[..., Any], device: Any, *arguments: Any) -> Any:
    """`launch`, with the results as NumPy arrays."""
    results = launch(function, device, *arguments)
    with standard_settings():
        return jax.device_get(results)


class _Kernel:
    """A function for one device and one kind of arguments. Threads share its one compilation."""

    def __init__(
        self,
        function: Callable[..., Any],
        device: Any,
        stride: int,
        donate: bool,
        tree: Any,
        *types: Any,
    ) -> None:
        self._function, self._device, self._stride, self._donate = function, device, stride, donate
        nodes = list(_nodes(tree))
        self._signature = function.__module__, function.__qualname__, stride, donate, nodes, types
        self._lock, self._program = threading.Lock(), None

    def program(self, arguments: tuple) -> Any:
        with self._lock:
            if self._program is None:
                name, device = self._function.__name__, self._device
                self._program = cached(name, self._signature, device, lambda: self._of(arguments))
                _COMPILED[name] += 1
        return self._program

    def _of(self, arguments: tuple) -> Any:
        program = jax.jit(
            strided(self._function, self._stride), donate_argnums=[0] if self._donate else []
        )
        options = _CPU_OPTIONS | (_QUICK_OPTIONS if _is_small(arguments) else {})
        return program.lower(*arguments).compile(options if self._device.platform == "cpu" else {})


_kernel = lru_cache(1024)(_Kernel)


def _flattened(arguments: tuple) -> tuple[list[Any], Any, tuple[type, ...]]:
    """Leaves, tree and dataclasses. JAX takes two of those with like fields for the same tree."""
    classes = []

    def visit(part: Any) -> bool:
        if hasattr(part, "__dataclass_fields__"):
            classes.append(type(part))
        return False

    leaves, tree = jax.tree.flatten(arguments, is_leaf=visit)
    return leaves, tree, tuple(classes)


def _is_small(arguments: tuple) -> bool:
    """Whether there is a narrow batch among the arguments, or none."""
    parts = jax.tree.leaves(arguments, is_leaf=lambda part: isinstance(part, Steps))
    widths = {part.span.shape[1:] for part in parts if isinstance(part, Steps)}
    return widths <= {SIZINGS["cpu"].lanes[:1]}


def _nodes(tree: Any) -> Iterator[Any]:
    """Every node's class and static fields."""
    yield tree.node_data()
    for child in tree.children():
        yield from _nodes(child)
    yield tree.num_leaves


def strided(function: Callable[..., Any], stride: int) -> Callable[..., Any]:
    """`function`, with so many steps in each turn of its loops over them."""

    def traced(*arguments: Any) -> Any:
        token = STRIDE.set(stride)
        try:
            return function(*arguments)
        finally:
            STRIDE.reset(token)

    traced.__name__ = function.__name__
    return traced


def compilations() -> int:
    """How many programs have been compiled or loaded."""
    return _COMPILED.total()


def seconds_spent(since: Mapping[str, float] | None = None) -> dict[str, float]:
    """How long this thread has waited for `compiling` and for `kernels`, and the `total` time."""
    now = {"total": time.perf_counter(), "compiling": 0.0, "kernels": 0.0} | vars(_this_thread)
    return {name: value - (since or {}).get(name, 0.0) for name, value in now.items()}


def add_seconds(waited: Mapping[str, float]) -> None:
    """Count as this thread's what was spent for it, here or by a worker."""
    for name in waited.keys() - {"total"}:
        setattr(_this_thread, name, getattr(_this_thread, name, 0.0) + waited[name])


@contextmanager
def _timed(activity: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    add_seconds({activity: time.perf_counter() - began})
