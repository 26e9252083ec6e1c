import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from roundel import _native
from roundel.comm import back_ends, buffers
from roundel.embedding import kernels, layout
from roundel.embedding.initializers import Uniform
from roundel.embedding.keys import Keys
from roundel.embedding.store import Store

seeds = st.integers(0, 2**32)
dims = st.one_of(st.integers(1, 140), st.sampled_from([16, 32, 64]))
each_back_end = st.sampled_from([_native.cpu, _native.simulated])
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@st.composite
def layouts(draw, rows=st.integers(1, 50), hashed=False):  # noqa: B008
    slots = draw(st.lists(st.tuples(rows, st.sampled_from(layout.SHARDINGS)), min_size=1, max_size=5))
    return layout.plan(*zip(*slots, strict=True), draw(st.integers(1, 9)), hashed=hashed)


@pytest.fixture(autouse=True, scope="module")
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
    back_ends.for_cpu_tensors = _native.cpu


def store_of(plan, rank=0, back_end=_native.cpu):
    back_ends.for_cpu_tensors = back_end
    return Store(plan, rank, torch.device("cpu"), initializers=[Uniform()] * len(plan.rows), seed=0, padded=True)


def draw_keys(seed, count, bounds):
    random = np.random.default_rng(seed)
    skewed = (random.random(count) ** random.choice([1, 8]) * bounds).astype(np.int64)
    return torch.from_numpy(np.where(random.random(count) < random.choice([0, 0.2]), -1, skewed))


@given(layouts(), each_back_end)
def test_every_key_has_a_row_of_its_own_on_the_ranks_that_hold_it(plan, back_end):
    longest, holders = max(plan.rows), 0
    keys = torch.stack([torch.arange(longest).where(torch.arange(longest) < rows, -1) for rows in plan.rows])
    for rank in range(plan.ranks):
        store = store_of(plan, rank, back_end)
        index, bad = store.kernels.locate_checking(Keys(keys.view(-1), len(keys), longest))
        assert bad == kernels.NONE_BAD and index[index != -1].tolist() == list(range(store.capacity))
        holders += (index >= 0).view_as(keys)
        for slot, rows in enumerate(plan.rows):
            held = plan.held(rank, slot, range(rows // 3, rows))
            assert list(range(store.capacity)[store.positions(slot, held)]) == index.view_as(keys)[slot, held].tolist()
    copies = torch.tensor([plan.ranks if owner == layout.REPLICATED else 1 for owner in plan.owners])
    assert torch.equal(holders, (keys >= 0) * copies[:, None])


@given(layouts(), each_back_end, st.sampled_from([-2, 50, 2**63 - 1, -(2**63)]), st.data())
def test_the_first_key_outside_its_slot_is_found(plan, back_end, key, data):
    keys = Keys(torch.zeros(8 * len(plan.rows), dtype=torch.int64), 4 * len(plan.rows), 2)
    position = data.draw(st.integers(0, len(keys.values) - 1))
    keys.values[position:] = key
    store = store_of(plan, 0, back_end)
    assert store.kernels.locate_checking(keys)[1] == store.kernels.group(keys, with_index=True).bad == position


@given(
    seeds,
    st.sampled_from([0, 1, 47, 1000, 9000]),
    st.one_of([layouts(st.sampled_from([1, 2, 1000, 2**21 + 1, 2**28]), hashed) for hashed in (False, True)]),
    each_back_end,
)
def test_each_distinct_key_is_one_group_in_its_owners_run(seed, batch, plan, back_end):
    slots = len(plan.rows)
    slot_of = np.arange(batch * slots * 2) // 2 % slots
    keys = draw_keys(seed, len(slot_of), np.array(plan.rows)[slot_of])
    groups = store_of(plan, 0, back_end).kernels.group(Keys(keys, batch * slots, 2), with_index=True)
    keys, numbers, real = keys.numpy(), groups.numbers.numpy(), keys.numpy() >= 0
    owners, group_slots = np.divmod(np.repeat(np.arange(groups.counts.size), groups.counts.ravel()), slots)
    assert len(groups.keys) == len(np.unique((keys * slots + slot_of)[real])) and (numbers[~real] == -1).all()
    np.testing.assert_array_equal(groups.keys.numpy()[numbers[real]], keys[real])
    np.testing.assert_array_equal(group_slots[numbers[real]], slot_of[real])
    np.testing.assert_array_equal(groups.positions[: real.sum()], numbers.argsort(kind="stable")[(~real).sum() :])
    np.testing.assert_array_equal(groups.offsets[1 : len(groups.keys) + 1], np.bincount(numbers[real]).cumsum())
    stated = np.array(plan.owners)[group_slots]
    by_row = owners if plan.hashed else groups.keys.numpy() % plan.ranks
    np.testing.assert_array_equal(owners, np.select([stated == -1, stated == -2], [by_row, plan.ranks], stated))


@given(seeds, dims, st.integers(0, 4), st.sampled_from([0, 1, 50, 3000]), each_back_end, dtypes)
def test_bags_and_their_gradients_match_numpy(seed, dim, bag, bags, back_end, dtype):
    random, run = np.random.default_rng(seed), store_of(layout.plan([200], "row", 1, hashed=False), 0, back_end).kernels
    table, gradient = (torch.from_numpy(random.standard_normal((rows, dim))).to(dtype) for rows in (200, bags))
    keys = Keys(draw_keys(seed, bags * bag, 200), bags, bag)
    weights = torch.from_numpy(random.random(bags * bag, np.float32)) if seed % 2 else None
    index, factors = (
        keys.values.numpy().reshape(bags, bag),
        1 if weights is None else weights.numpy().reshape(bags, bag, 1),
    )
    expected = (np.vstack([table.double(), np.zeros(dim)])[index] * factors).sum(1)
    pooled = run.sum_bags(table, keys, weights, torch.empty(bags, dim, dtype=dtype))
    np.testing.assert_allclose(pooled.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)

    expected, groups = np.zeros((201, dim)), run.group(keys, with_index=False)
    np.add.at(expected, index, 0.5 * gradient.double().numpy()[:, None] * factors)
    sums = run.sum_groups(gradient, groups, bag=bag, weights=weights, scale=0.5, counted=len(groups.keys) // 2)
    expected = expected[groups.keys.numpy()]
    np.testing.assert_allclose(sums.values, expected, rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose(sums.squares, np.square(expected).sum(1), rtol=1e-3, atol=1e-3)
    assert sums.squared_norm == pytest.approx(np.square(expected[: len(expected) // 2]).sum(), rel=1e-4)


@pytest.mark.parametrize("dim", [32, 36])
def test_an_output_too_large_for_the_cache_is_right_and_does_not_depend_on_the_threads(dim):
    run = store_of(layout.plan([400_000] * 2, "row", 1, hashed=False)).kernels
    table, keys = torch.randn(400_000, dim), Keys(draw_keys(1, 600_000, 400_000).clamp(min=0), 600_000, 1)
    output = run.sum_bags(table, keys, None, run.empty(600_000, dim))
    assert torch.equal(output, table[keys.values])
    several = run.sum_groups(output, run.group(keys, with_index=False), counted=600_000)
    torch.set_num_threads(1)
    one = run.sum_groups(output, run.group(keys, with_index=False), counted=600_000)
    torch.set_num_threads(3)
    assert torch.equal(one.values, several.values) and one.squared_norm == several.squared_norm


def test_a_buffer_is_reused_only_once_its_last_view_is_gone():
    first = buffers.empty(12_345_678)
    address, view = first.data_ptr(), first[5:].detach()
    del first
    second = buffers.empty(12_345_678)
    assert second.data_ptr() != address
    del view
    assert buffers.empty(12_345_678).data_ptr() == address
