import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from roundel.comm import buffers
from roundel.embedding import kernels
from roundel.embedding.layout import Layout

seeds = st.integers(0, 2**32)
dims = st.one_of(st.integers(1, 140), st.sampled_from([16, 32, 64]))
layouts = st.builds(Layout, st.lists(st.integers(1, 50), min_size=1, max_size=5).map(tuple), st.integers(1, 9))


@pytest.fixture(autouse=True, scope="module")
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def draw_addresses(seed, count, bound):
    random = np.random.default_rng(seed)
    skewed = (random.random(count) ** random.choice([1, 8]) * bound).astype(np.int64)
    return torch.from_numpy(np.where(random.random(count) < random.choice([0, 0.2]), -1, skewed))


@given(layouts)
def test_every_key_has_a_place_of_its_own_on_the_rank_that_its_remainder_names(layout):
    longest = max(layout.rows)
    keys = torch.stack([torch.arange(longest).where(torch.arange(longest) < rows, -1) for rows in layout.rows])
    addresses, bad = kernels.locate(layout, keys.unsqueeze(0))
    addresses, real = addresses.view_as(keys), keys >= 0
    assert bad == -1 and addresses[~real].eq(-1).all()
    assert len(addresses[real].unique()) == sum(layout.rows)
    assert torch.equal(addresses[real] // layout.capacity, keys[real] % layout.ranks)
    for slot, rows in enumerate(layout.rows):
        for rank in range(layout.ranks):
            span = range(rows // 3, rows)
            expected = addresses[slot, span[layout.among(rank, span)]] % layout.capacity
            assert list(range(layout.capacity)[layout.positions(rank, slot, span)]) == expected.tolist()


@given(layouts, st.sampled_from([-2, 50, 2**63 - 1, -(2**63)]), st.data())
def test_the_first_key_outside_its_slot_is_found(layout, key, data):
    keys = torch.zeros(4, len(layout.rows), 2, dtype=torch.int64)
    position = data.draw(st.integers(0, keys.numel() - 1))
    keys.view(-1)[position:] = key
    assert kernels.locate(layout, keys)[1] == position


@given(
    seeds,
    st.sampled_from([0, 1, 47, 48, 1000, 20_000, 140_000]),
    st.sampled_from([1, 2, 1000, 2**21 + 1, 2**33, 2**36]),
)
def test_grouping_matches_a_stable_sort(seed, count, bound):
    addresses = draw_addresses(seed, count, bound)
    groups = kernels.group(addresses, bound)
    values = addresses.numpy()
    distinct, sizes = np.unique(values[values >= 0], return_counts=True)
    np.testing.assert_array_equal(groups.distinct, distinct)
    np.testing.assert_array_equal(groups.offsets[: len(distinct) + 1], [0, *sizes.cumsum()])
    np.testing.assert_array_equal(groups.positions[: sizes.sum()], values.argsort(kind="stable")[count - sizes.sum() :])
    np.testing.assert_array_equal(
        kernels.number_positions(groups), np.where(values < 0, -1, distinct.searchsorted(values))
    )


@given(seeds, dims, st.integers(0, 4), st.sampled_from([0, 1, 50, 3000]))
def test_bags_and_their_gradients_match_numpy(seed, dim, bag, bags):
    random = np.random.default_rng(seed)
    table, gradient = (random.standard_normal((rows, dim), dtype=np.float32) for rows in (200, bags))
    addresses = draw_addresses(seed, bags * bag, 200)
    index = addresses.numpy().reshape(bags, bag)
    padded = np.vstack([table, np.zeros(dim)])
    pooled = kernels.sum_bags(torch.from_numpy(table), addresses, bags, bag=bag)
    np.testing.assert_allclose(pooled, padded[index].sum(1), rtol=1e-5, atol=1e-5)

    expected = np.zeros((201, dim))
    np.add.at(expected, index, 0.5 * gradient[:, None])
    summed = kernels.sum_groups(torch.from_numpy(gradient), kernels.group(addresses, 200), bag=bag, scale=0.5)
    np.testing.assert_allclose(summed.values, expected[summed.rows.numpy()], rtol=1e-4, atol=1e-3)
    assert summed.squared_norm == pytest.approx(np.square(expected[:200]).sum(), rel=1e-4)

    shard, sums, change = torch.tensor(table), torch.ones(200), 3 * expected[:200]
    kernels.step_rowwise_adagrad(shard, sums, summed, scale=3, lr=0.1, eps=0.01)
    kernels.step_sgd(shard, summed, scale=3, lr=0.001)
    expected_sums = 1 + np.square(change).mean(1)
    rates = 0.001 + 0.1 / (np.sqrt(expected_sums) + 0.01)
    np.testing.assert_allclose(sums, expected_sums, rtol=1e-4)
    np.testing.assert_allclose(shard, table - rates[:, None] * change, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dim", [32, 36])
def test_an_output_too_large_for_the_cache_is_right_and_does_not_depend_on_the_threads(dim):
    table, addresses = torch.randn(400_000, dim), draw_addresses(1, 600_000, 400_000).clamp(min=0)
    output = kernels.sum_bags(table, addresses, len(addresses))
    assert torch.equal(output, table[addresses])
    several = kernels.sum_groups(output, kernels.group(addresses, 400_000))
    torch.set_num_threads(1)
    one = kernels.sum_groups(output, kernels.group(addresses, 400_000))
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
