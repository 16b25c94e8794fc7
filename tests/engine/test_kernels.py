from dataclasses import make_dataclass

import jax

from tdmjax.engine.kernels import call, find_devices


def test_methods_that_differ_only_in_their_class_never_share_a_program():
    def answer(nested):
        return nested[0].number

    device = find_devices("cpu")[0]
    kinds = [make_dataclass("Method", [], namespace={"number": i}, frozen=True) for i in range(100)]
    methods = [jax.tree_util.register_dataclass(kind)() for kind in kinds]
    assert [call(answer, device, (method,)) for method in methods] == list(range(100))
