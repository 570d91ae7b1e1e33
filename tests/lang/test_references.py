import math
import types

import numpy as np

import numba_hopper as nh
from numba_hopper.lang.references import get_references, uses_library

pi = "an unrelated global with an attribute's name"


def test_references_follow_module_attributes_closures_and_nested_functions():
    scale = 3

    def function(x):
        return len([math.pi * scale for _ in x]), lambda: np.linalg.norm(undefined)  # noqa: F821

    assert {reference.name: reference[1:] for reference in get_references(function)} == {
        "len": (len, None),
        "pi": (math.pi, math),
        "scale": (3, None),
        "norm": (np.linalg.norm, np.linalg),
    }


def test_uses_library_looks_through_helpers_module_aliases_and_recursion():
    helpers = types.ModuleType("helpers")
    helpers.get_rank = lambda: nh.cluster.rank()

    def aliasing():
        alias = helpers
        return alias.get_rank()

    def recursive():
        return recursive() + math.pi

    assert uses_library([lambda: helpers.get_rank()])
    assert uses_library([aliasing])
    assert not uses_library([recursive])


def test_a_function_with_no_module_name_is_walked():
    namespace = {"nh": nh}
    exec("def plain(): pass\ndef clustered(): nh.cluster.sync()", namespace)
    assert [uses_library([namespace[name]]) for name in ("plain", "clustered")] == [False, True]
