import os
from dataclasses import make_dataclass

import jax
import pytest
from pandas.testing import assert_frame_equal

import tdmjax
from tdmjax.engine.backend import call, find_devices


def test_methods_that_differ_only_in_their_class_never_share_a_program():
    def answer(nested):
        return nested[0].number

    device = find_devices("cpu")[0]
    kinds = [make_dataclass("Method", [], namespace={"number": i}, frozen=True) for i in range(100)]
    methods = [jax.tree_util.register_dataclass(kind)() for kind in kinds]
    assert [call(answer, device, (method,)) for method in methods] == list(range(100))


def test_methods_that_differ_only_in_a_class_within_them_never_share_a_program():
    def answer(outer):
        return outer.inner["part"].number

    device = find_devices("cpu")[0]
    outer = jax.tree_util.register_dataclass(make_dataclass("Outer", ["inner"], frozen=True))
    kinds = [make_dataclass("Inner", [], namespace={"number": i}, frozen=True) for i in range(100)]
    methods = [outer({"part": jax.tree_util.register_dataclass(kind)()}) for kind in kinds]
    assert [call(answer, device, method) for method in methods] == list(range(100))


@pytest.fixture
def configure():
    """Sets options of JAX for every thread, as a user's script does."""
    before, names = dict(jax.config.values), []
    yield lambda name, value: (names.append(name), jax.config.update(name, value))
    for name in names:
        jax.config.update(name, before[name])


def test_a_users_settings_of_jax_change_no_result(example, configure):
    def tables():
        study = tdmjax.study(example, "le2014", methods="conventional", levels="all", report=False)
        return study.metrics, tdmjax.simulate(5)

    expected = tables()
    configure("jax_numpy_rank_promotion", "raise")
    configure("jax_numpy_dtype_promotion", "strict")
    configure("jax_debug_nans", True)
    configure("jax_debug_infs", True)
    for direction in ("host_to_device", "device_to_device", "device_to_host"):
        configure(f"jax_transfer_guard_{direction}", "disallow")
    for table, same in zip(tables(), expected, strict=True):
        assert_frame_equal(table, same)


@pytest.mark.parametrize("chosen", [None, "true"])
def test_a_gpus_memory_is_taken_as_needed_unless_the_user_chose(monkeypatch, chosen):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    monkeypatch.setenv(name, chosen) if chosen else monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [os.environ[name]])
    assert find_devices("gpu") == [chosen or "false"]
    assert os.environ.get(name) == chosen
