"""What can be known of the GPU's programs without a GPU."""

from dataclasses import replace

import jax
import pytest
from pandas.testing import assert_frame_equal

import tdmjax
from tdmjax.engine import backend

GPU = backend.SIZINGS["gpu"]


def everything(cohort):
    study = tdmjax.study(cohort, "le2014", levels="all,peak", bootstrap=0)
    sweep = tdmjax.sweep(cohort, "le2014", bootstrap=0, flat_coefs=[0.02, 0.3])
    fit = tdmjax.fit(cohort, "le2014")
    regimens = tdmjax.regimens(cohort, "le2014")
    return study.forecasts, study.paths, sweep.metrics, fit.parameters, regimens.best


@pytest.fixture(scope="module")
def cohort():
    return tdmjax.simulate(40, seed=2)


@pytest.fixture(scope="module")
def in_the_gpus_form(cohort):
    """The tables from a GPU's strides and grades, in narrower batches, and each kernel's inputs."""
    kernels, program = {}, backend._Kernel.program

    def recording(kernel, arguments):
        shapes = jax.eval_shape(lambda: arguments)
        kernels[kernel._function, type(arguments[0]).__name__] = shapes
        return program(kernel, arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(backend.SIZINGS, "cpu", replace(GPU, lanes=(64, 128)))
        patch.setattr(backend._Kernel, "program", recording)
        return everything(cohort), kernels


def test_every_method_gives_the_cpus_numbers_in_the_gpus_form(cohort, in_the_gpus_form):
    tables = in_the_gpus_form[0]
    assert tables[0]["method"].nunique() == len(tdmjax.registry.METHODS)
    for table, expected in zip(tables, everything(cohort), strict=True):
        assert_frame_equal(table, expected, rtol=1e-6, atol=1e-6)


def test_every_kernel_lowers_for_cuda(in_the_gpus_form):
    kernels = in_the_gpus_form[1]
    names = {function.__name__ for function, _ in kernels}
    assert {"gather", "map_forecasts", "kalman_forecast", "forecast_batch", "_add"} <= names
    for (function, _), arguments in kernels.items():
        leaves, tree = jax.tree.flatten(arguments)
        traced = backend.strided(function, GPU.stride)
        flat = jax.jit(lambda *x, f=traced, tree=tree: jax.tree.leaves(f(*tree.unflatten(x))))
        with jax.enable_x64(True):
            assert jax.export.export(flat, platforms=["cuda"])(*leaves).platforms == ("cuda",)
