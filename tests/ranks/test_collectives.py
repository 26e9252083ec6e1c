import random

import numpy as np
import pytest
import torch

import roundel.torch as rd
from roundel.comm import collectives, engine
from tests.launch import LAYOUTS, on_ranks

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
SHAPES = [(), (0,), (1,), (3, 0, 2), (7, 5), (2051,), (33, 1021), (300_007,)]


def contribution(case, rank, shape, dtype):
    values = np.random.default_rng([case, rank]).uniform(0 if dtype == torch.uint8 else -3, 3, shape)
    return torch.tensor(values).to(dtype)


def reduce_random_cases():
    choose = random.Random(0)
    results = []
    for case in range(150):
        shape, dtype, op = choose.choice(SHAPES), choose.choice(FLOATS + INTEGERS), choose.choice(list(rd.ReduceOp))
        everyone = np.stack([contribution(case, rank, shape, dtype).double().numpy() for rank in range(rd.size())])
        expected = getattr(np, {"Average": "mean", "Product": "prod"}.get(op.name, op.name.lower()))(everyone, axis=0)
        mine = contribution(case, rd.rank(), shape, dtype)
        if mine.dim() == 2 and case % 2 == rd.rank() % 2:
            mine = mine.T.contiguous().T  # The same values in another memory order, on some ranks only.
        result = rd.allreduce_(mine, op=op)
        assert result is mine
        tolerance = 16 * torch.finfo(dtype).eps if dtype.is_floating_point else 0
        expected = expected if dtype.is_floating_point else np.trunc(expected)
        np.testing.assert_allclose(result.double(), expected, rtol=tolerance, atol=tolerance, err_msg=f"{op} {dtype}")
        results.append(result.double().numpy().tobytes()[:100_000])
    return results


@pytest.mark.parametrize("layout", [*LAYOUTS, "1x4"])
def test_allreduce_matches_numpy_and_gives_every_rank_the_same_bits(layout):
    first, *others = on_ranks(layout, reduce_random_cases)
    assert all(other == first for other in others)


def sum_every_half_value():
    for dtype in (torch.float16, torch.bfloat16):
        every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        other = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
        for a, b in ((every, other), (every, every.roll(1))):
            for op, expected in ((rd.Sum, a.float() + b.float()), (rd.Average, (a.float() + b.float()) / 2)):
                result = rd.allreduce((a, b)[rd.rank()], op=op)
                torch.testing.assert_close(result, expected.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_every_16_bit_value_rounds_as_torch_rounds_it():
    on_ranks("1x2", sum_every_half_value)


def average_extremes():
    assert rd.allreduce(torch.tensor([60000.0], dtype=torch.float16)).item() == 60000
    assert rd.allreduce(torch.tensor([2**63 - 1, -(2**63)])).tolist() == [2**63 - 1, -(2**63)]
    assert rd.allreduce(torch.tensor([127 - rd.rank(), -rd.rank()], dtype=torch.int8)).tolist() == [125, -1]
    for op in (rd.Min, rd.Max):
        assert rd.allreduce(torch.full((400_000,), torch.nan if rd.rank() == 2 else 1.0), op=op).isnan().all()
    assert rd.allreduce(torch.tensor(complex(rd.rank(), 1))).item() == 1.5 + 1j


@pytest.mark.parametrize("layout", ["1x4", "2x2"])
def test_an_average_does_not_overflow_and_a_nan_is_not_dropped(layout):
    on_ranks(layout, average_extremes)


def broadcast_from_each():
    for root in range(rd.size()):
        for case, shape in enumerate(SHAPES):
            dtype = [torch.float32, torch.bool, torch.int16, torch.complex64][(case + root) % 4]
            mine = contribution(case, rd.rank(), shape, dtype)
            assert torch.equal(rd.broadcast(mine, root), contribution(case, root, shape, dtype))
            assert torch.equal(mine, contribution(case, rd.rank(), shape, dtype))

    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Linear(6, 2).double())
        model[:2](torch.randn(2, 3, 8, 8))
        return model.to(memory_format=torch.channels_last)

    model = build(rd.rank())
    rd.broadcast_parameters(model.state_dict(), root_rank=rd.size() - 1)
    torch.testing.assert_close(model.state_dict(), build(rd.size() - 1).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_broadcast_gives_the_roots_values(layout):
    on_ranks(layout, broadcast_from_each)


def differentiate():
    x = torch.ones(2, requires_grad=True)
    (rd.allreduce(x, op=rd.Sum) * (rd.rank() + 1)).sum().backward()
    y = torch.ones(2, requires_grad=True)
    (rd.broadcast(y, 1) * (rd.rank() + 1)).sum().backward()
    saved = torch.ones(2)
    product = (x * saved).sum()
    rd.allreduce_(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    return x.grad[0].item(), y.grad[0].item()


def test_collectives_have_horovods_gradients():
    assert on_ranks("1x2", differentiate) == [(3, 0), (3, 1.5)]


def submit_in_own_order():
    """Spies on the transport, below the sequencer: a size tells one collective from another."""
    transport, launched = engine.current().cpu, []
    for kind in ("allreduce", "broadcast", "alltoall"):
        real = getattr(transport, kind)

        def spy(data, *rest, kind=kind, real=real):
            launched.append(kind if kind == "alltoall" else (kind, sum(each.numel() for each in data)))
            real(data, *rest)

        setattr(transport, kind, spy)

    table = rd.ShardedEmbedding([50], 4)
    layer = torch.nn.Linear(4, 300)
    optimizer = rd.DistributedOptimizer(torch.optim.SGD(layer.parameters(), lr=0.1))
    shuffle = random.Random(rd.rank())
    for _ in range(10):
        handles = {}
        sizes = shuffle.sample(range(1, 21), 20)
        cut = shuffle.randrange(20)
        for size in sizes[:cut]:
            handles[size] = rd.allreduce_async(torch.full((size,), float(size)), name=f"t{size}", op=rd.Sum)
        rd.broadcast(torch.zeros(99), 0)
        layer(table(torch.tensor([[rd.rank()]]))).sum().backward()
        optimizer.step()
        for size in sizes[cut:]:
            handles[size] = rd.allreduce_async(torch.full((size,), float(size)), name=f"t{size}", op=rd.Sum)
        for size, handle in handles.items():
            assert rd.synchronize(handle).tolist() == [size * rd.size()] * size
            assert rd.poll(handle)
    return launched


@pytest.mark.parametrize("layout", ["1x3", "2x2"])
def test_all_ranks_launch_their_collectives_in_one_order(layout):
    first, *others = on_ranks(layout, submit_in_own_order)
    assert len(first) == 10 * (20 + 1 + 1 + 6)  # Named ones, broadcast, one bucket, the table's exchanges.
    assert all(other == first for other in others)


def share_long_values():
    assert collectives.share("x" * 2_500_000 * rd.rank(), kind="test") == [
        "x" * 2_500_000 * n for n in range(rd.size())
    ]
    same = "y" * 1_500_000
    assert collectives.share(same, kind="test") == [same] * rd.size()


@pytest.mark.parametrize("layout", ["1x3", "2x1"])
def test_a_message_may_be_longer_than_the_shared_window(layout):
    on_ranks(layout, share_long_values)


def use_torch_distributed_too(first):
    for which in (first, {"torch": "roundel", "roundel": "torch"}[first]):
        rd.init() if which == "roundel" else torch.distributed.init_process_group("gloo")
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    rd.shutdown()
    assert not rd.is_initialized()
    rd.init()
    result = rd.allreduce(total, op=rd.Sum).item()
    torch.distributed.destroy_process_group()
    return result


@pytest.mark.parametrize("first", ["torch", "roundel"])
def test_it_runs_beside_torch_distributed_and_can_start_again(first):
    assert on_ranks("2x1", use_torch_distributed_too, first, init=False) == [4, 4]
