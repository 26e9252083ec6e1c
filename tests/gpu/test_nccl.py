"""Two ranks over NCCL: each on a GPU of its own, or both on the only one."""

import copy
import os

import pytest
import torch
from torch import nn

import roundel.torch as rd
from tests.launch import on_ranks


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not torch.cuda.device_count():
        pytest.fail("make test-gpu needs a GPU and a CUDA build of torch")


def use_a_gpu():
    torch.cuda.set_device(rd.rank() % torch.cuda.device_count())
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if torch.cuda.device_count() < rd.size():  # NCCL lets ranks share a GPU only if they pose as separate hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{rd.rank()}"


def reduce_and_broadcast():
    use_a_gpu()
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64):
        mine = torch.full((1000, 3), 2 * rd.rank() + 2, dtype=dtype, device="cuda").T
        for op, expected in [(rd.Average, 3), (rd.Sum, 6), (rd.Min, 2), (rd.Max, 4), (rd.Product, 8)]:
            assert rd.allreduce(mine, op=op).eq(expected).all()
        assert rd.broadcast(mine, 1).eq(4).all()
    with pytest.raises(rd.HorovodInternalError, match="sent device"):
        rd.allreduce(torch.ones(1, device="cuda" if rd.rank() else "cpu"))


def test_collectives_of_cuda_tensors():
    on_ranks("1x2", reduce_and_broadcast)


def reduce_behind_slow_work():
    use_a_gpu()
    rd.allreduce(torch.ones(1, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(200_000_000 * rd.rank())
        handle = rd.allreduce_async_(values.add_(rd.rank() + 1), op=rd.Sum)
        return rd.synchronize(handle).mean().item()


def test_a_collective_keeps_its_place_on_the_callers_stream():
    assert on_ranks("1x2", reduce_behind_slow_work) == [3, 3]


def train_and_resume(directory):
    use_a_gpu()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).cuda()
    reference, restored = copy.deepcopy(model), copy.deepcopy(model)
    table = rd.ShardedEmbedding([50], 8)
    weight = table.gather().cuda().requires_grad_()
    optimizers = [
        rd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1)),
        rd.optim.SparseSGD(table.parameters(), lr=0.1),
        torch.optim.SGD([weight, *reference.parameters()], lr=0.1),
    ]
    for keys in torch.randint(50, (5, rd.size(), 16, 1)):
        model(table(keys[rd.rank()]).cuda()).square().mean().backward()
        reference(weight[keys]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(table.gather(), weight.detach().cpu())
    rd.Checkpointer(directory, model=model).save(5)
    assert rd.Checkpointer(directory, model=restored).restore() == 5
    torch.testing.assert_close(restored.state_dict(), reference.state_dict())
    with pytest.raises(NotImplementedError, match="no CUDA kernels"):
        table.cuda()


def test_dense_layers_on_gpus_over_a_table_on_the_cpu_match_one_process(tmp_path):
    on_ranks("1x2", train_and_resume, tmp_path)
