import json
import math
from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from roundel.checkpoint import tree

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
keys = scalars | st.tuples(st.integers(), st.text()) | st.sampled_from(["array", "dict", "tuple"])
plain = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner) | st.lists(keys).map(Counter)
    ),
    max_leaves=12,
)


def round_trip(value):
    arrays = []
    text = json.dumps(tree.encode(value, "state", arrays), allow_nan=False)
    return tree.decode(json.loads(text), lambda index: arrays[index].value)


@given(plain)
def test_plain_data_comes_back_with_its_types(value):
    assert repr(round_trip(value)) == repr(value)


def test_numpy_values_nan_and_a_modules_versions_come_back():
    module = torch.nn.BatchNorm1d(2).state_dict()
    loaded = round_trip([np.float32(0.5), np.arange(3, dtype=np.uint32), math.nan, module])
    assert loaded[0] == 0.5 and repr(loaded[1]) == "array([0, 1, 2], dtype=uint32)" and math.isnan(loaded[2])
    assert loaded[3]._metadata == module._metadata
