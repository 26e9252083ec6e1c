"""DistributedOptimizer's arguments, each against one plain process that is given all the ranks' losses."""

import copy
import gc
import itertools
import threading

import pytest
import torch
from torch import nn

import roundel.torch as rd
from roundel.comm import engine
from roundel.torch import buckets
from tests.launch import on_ranks


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(20, 4, sparse=sparse)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, step, rank):
        """Which layers take part depends on the rank and the step."""
        generator = torch.Generator().manual_seed(step * 100 + rank)
        x = torch.randn(5, 4, generator=generator)
        if (step + rank) % 3:
            x = x + self.words(torch.randint(20, (5,), generator=generator))
        for layer in self.layers[: 2 + (step + rank) % 2]:
            x = layer(x).tanh()
        return x.square().mean()


class Doubling(rd.compression.Compressor):
    @staticmethod
    def compress(tensor):
        return tensor.double().view(-1) * 2, tensor.shape

    @staticmethod
    def decompress(tensor, ctx):
        return (tensor / 2).float().view(ctx)


def pair_up(sparse=False, **options):
    buckets.BUCKET_BYTES = 100
    model, reference = Model(sparse), Model()
    if options.get("groups") == "some":
        options["groups"] = [[model.layers[2].bias, model.layers[0].weight], model.layers[1].parameters()]
    optimizer = rd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.1), model.named_parameters(), **options
    )
    return model, optimizer, reference, torch.optim.SGD(reference.parameters(), lr=0.1)


def train(options):
    if "process_set" in options:
        options = {**options, "process_set": rd.add_process_set(options["process_set"])}
    process_set = options.get("process_set", rd.global_process_set)
    ranks = process_set.ranks if process_set.included() else [rd.rank()]
    model, optimizer, reference, plain = pair_up(**options)
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in (optimizer, plain)]
    for step in range(6):
        if step != 3:  # Gradients also carry over a step.
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            plain.zero_grad(set_to_none=step % 2 == 0)
        for batch in (2 * step, 2 * step + 1):
            model(batch, rd.rank()).backward()
            (
                sum(reference(batch, rank) for rank in ranks) / (1 if options.get("op") is rd.Sum else len(ranks))
            ).backward()
        optimizer.synchronize()
        for each in (model, reference):
            nn.utils.clip_grad_norm_(each.layers.parameters(), 0.2)
        with optimizer.skip_synchronize():
            optimizer.step()
        plain.step()
        for scheduler in schedulers:
            scheduler.step()
    tolerance = 2e-4 if options.get("compression") is rd.Compression.fp16 else 1e-6
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=tolerance)
    assert model.words.weight.grad.is_sparse == (options.get("sparse", False) and not options.get("sparse_as_dense"))
    return (
        torch.cat([each.detach().view(-1) for each in model.parameters()]).tolist() if process_set.included() else None
    )


def train_with_each():
    return [
        train(options)
        for options in [
            {"op": rd.Sum},
            {"op": rd.Sum, "backward_passes_per_step": 2},
            {"op": rd.Sum, "sparse": True},
            {"sparse": True},
            {"sparse": True, "sparse_as_dense": True},
            {"gradient_predivide_factor": 4, "compression": rd.Compression.fp16},
            {"compression": Doubling, "num_groups": 2},
            {"groups": 30, "backward_passes_per_step": 2},
            {"groups": "some"},
            {"process_set": [1, 2], "op": rd.Sum},
            {"process_set": [0, 2]},
        ]
    ]


@pytest.mark.parametrize(("layout", "cores"), [("1x3", 2), ("1x3", 8), ("2x2", 2)])
def test_each_argument_gives_one_process_s_result(layout, cores):
    for weights in zip(*on_ranks(layout, train_with_each, cores=cores), strict=True):
        first, *others = filter(None, weights)
        assert others and all(other == first for other in others)


TOO_LARGE_TO_FUSE = 20_000


def watch_the_wire():
    transport, sent = engine.world().cpu, []
    real = transport.allreduce
    transport.allreduce = lambda data, *rest: (
        sent.append([(each.dtype, each.numel() / TOO_LARGE_TO_FUSE) for each in data]) or real(data, *rest)
    )
    for options in ({"groups": 3}, {"groups": 1, "compression": rd.Compression.fp16}):
        parameters = [nn.Parameter(torch.ones(size * TOO_LARGE_TO_FUSE)) for size in range(1, 6)]
        optimizer = rd.DistributedOptimizer(torch.optim.SGD(parameters), backward_passes_per_step=5, **options)
        optimizer.set_backward_passes_per_step(2)
        for _ in range(2):
            torch.cat(parameters).sum().backward()
    return sent


def test_groups_and_compression_decide_what_travels():
    groups = [[(torch.float32, size) for size in sizes] for sizes in ([5], [4, 3], [2, 1])]
    assert on_ranks("1x2", watch_the_wire)[0] == [*groups, [(torch.float16, 15)]]


def hold_parameters_in_own_order():
    buckets.BUCKET_BYTES = 10
    named = {name: nn.Parameter(torch.zeros(1)) for name in list(itertools.permutations("abcd"))[7 * rd.rank()]}
    optimizer = rd.DistributedOptimizer(torch.optim.SGD(named.values(), lr=1), named.items())
    for _ in range(3):
        optimizer.zero_grad()
        sum(named[name] * weight * rd.rank() for weight, name in enumerate("abcd")).backward()
        optimizer.step()
    assert [named[name].item() for name in "abcd"] == [0, -3, -6, -9]
    odd = nn.Parameter(torch.zeros(1))
    _optimizer = rd.DistributedOptimizer(torch.optim.SGD([odd]), [("x" if rd.rank() else "y", odd)])
    with pytest.raises(rd.HorovodInternalError, match="Only one of them has x"):
        odd.sum().backward()


def test_named_parameters_pair_up_by_name():
    on_ranks("1x3", hold_parameters_in_own_order, cores=8)


def train_unevenly(passes):
    """Rank 0 has 10 batches and the others 11."""
    model, optimizer, reference, plain = pair_up(backward_passes_per_step=passes)
    for _ in range(2):
        for step in range(11):
            plain.zero_grad()
            (passes * sum(reference(step, rank) for rank in range(step == 10, rd.size())) / rd.size()).backward()
            plain.step()
            if step < 10 or rd.rank():
                optimizer.zero_grad()
                for _ in range(passes):
                    model(step, rd.rank()).backward()
                optimizer.step()
        rd.broadcast_parameters(model.state_dict(), rd.join())
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
    if rd.rank():
        optimizer.set_backward_passes_per_step(1)
        optimizer.zero_grad()
        for passes in (2, 1, 2):  # What is cleared before a step does no harm, as in a GAN.
            optimizer.zero_grad()
            for _ in range(passes):
                model(0, 0).backward()
            if passes == 1:
                optimizer.step()
        with pytest.raises(rd.HorovodInternalError, match="set backward_passes_per_step"):
            optimizer.step()
    rd.join()


@pytest.mark.parametrize(("layout", "passes"), [("1x2", 1), ("2x2", 2)])
def test_join_lets_ranks_with_more_batches_finish(layout, passes):
    on_ranks(layout, train_unevenly, passes)


def leave_without_join():
    model, optimizer, *_ = pair_up()
    for step in range(10):
        model(step, rd.rank()).backward()
        optimizer.step()
    if rd.rank():
        with pytest.raises(rd.HorovodInternalError, match="rank 0 has exited"):
            model(10, 1).backward()


def test_without_join_the_rank_that_left_is_named():
    on_ranks("1x2", leave_without_join)


class Halving(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["params"][0].grad.div_(2)
        super().step()


def handle_summed_gradients():
    """The ranks' gradients are 1 and 2."""

    def fresh(kind=torch.optim.SGD, **options):
        weight = nn.Parameter(torch.zeros(1))
        optimizer = rd.DistributedOptimizer(kind([weight], lr=1), **{"op": rd.Sum, **options})
        (weight * (1 + rd.rank())).backward()
        return weight, optimizer

    weight, optimizer = fresh()
    weight.grad = weight.grad.clamp(max=2.5)
    with pytest.raises(RuntimeError, match="skip_synchronize"):
        optimizer.step()
    with optimizer.skip_synchronize():
        optimizer.step()
    weight.grad.data.fill_(10 * (1 + rd.rank()))
    optimizer.step()
    assert weight.item() == -32.5

    second = rd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=rd.Sum)
    second.zero_grad()
    (weight * (1 + rd.rank())).backward()
    optimizer.step()
    second.step()
    assert weight.item() == -38.5

    for op, expected in ((rd.Sum, -1.5), (rd.Adasum, -0.75)):
        weight, optimizer = fresh(Halving, op=op)
        optimizer.step()
        assert weight.item() == expected


def test_a_summed_gradient_is_summed_exactly_once():
    on_ranks("1x2", handle_summed_gradients)


def train_only_what_is_new():
    old, thawed, added = (nn.Parameter(torch.zeros(1), requires_grad=wanted) for wanted in (True, False, True))
    optimizer = rd.DistributedOptimizer(torch.optim.SGD([old, thawed]))
    (thawed.requires_grad_() * rd.rank()).backward()
    optimizer.add_param_group({"params": [added]})
    (added * rd.rank()).backward()
    assert thawed.grad == added.grad == 0.5


def test_a_pass_over_unfrozen_or_added_parameters_alone_is_reduced():
    on_ranks("1x2", train_only_what_is_new)


def overflow_on_one_rank(op):
    weight, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = rd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=op, backward_passes_per_step=2)
    for step in range(3):
        optimizer.zero_grad()
        for _ in range(2):
            scaler.scale(weight * (torch.inf if (step, rd.rank()) == (1, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return weight.item(), scaler.get_scale()


@pytest.mark.parametrize("op", [rd.Average, rd.Adasum])
def test_every_rank_skips_a_step_that_overflows_on_one(op):
    assert on_ranks("1x2", overflow_on_one_rank, op) == [(-4, 4)] * 2


def resume_a_fused_optimizer():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
    optimizer = rd.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.1, fused=True))
    held = optimizer.param_groups[0]
    for step in range(3):
        optimizer.zero_grad()
        model(torch.randn(2, 3, 4, 4) + rd.rank()).square().mean().backward()
        optimizer.step()
        rd.broadcast_optimizer_state(optimizer, 0)
        held["lr"] = 0.2 + step
    return model.weight.tolist()


def test_broadcast_state_keeps_its_memory_order_and_the_scripts_groups():
    first, second = on_ranks("1x2", resume_a_fused_optimizer)
    assert first == second


def step_adaptively():
    parameter = nn.Parameter(torch.zeros(2))
    same = nn.Parameter(torch.zeros(2))
    optimizer = rd.DistributedOptimizer(torch.optim.SGD([parameter, same], lr=1, momentum=0.5), op=rd.Adasum)
    for _ in range(2):
        optimizer.zero_grad()
        (parameter[rd.rank()] + same.sum() * (1 + 2 * rd.rank())).backward()
        optimizer.step()
    return parameter.tolist(), same.tolist()


def test_adasum_adds_orthogonal_steps_and_averages_parallel_ones():
    assert on_ranks("1x2", step_adaptively) == [([-2.5, -2.5], [-5, -5])] * 2


def load_on_the_root_alone():
    for kind, options in [
        (torch.optim.AdamW, {"betas": (0.5, 0.6), "amsgrad": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
    ]:
        source = Model()
        saved = kind(source.parameters(), lr=torch.tensor(0.25), weight_decay=0.5, **options)
        source(0, 1).backward()
        saved.step()
        saved.state[source.words.weight]["extra"] = torch.tensor([2**40 + 1])
        for root_has_state in (True, False):
            model = Model()
            optimizer = rd.DistributedOptimizer(kind(model.parameters(), lr=1.0, weight_decay=0.1))
            expected = copy.deepcopy((saved if root_has_state else optimizer).state_dict())
            if (rd.rank() == 1) == root_has_state:
                optimizer.load_state_dict(copy.deepcopy(saved.state_dict()))
                optimizer.state[model.words.weight]["extra"] = torch.tensor([2**40 + 1])
            rd.broadcast_optimizer_state(optimizer, root_rank=1)
            torch.testing.assert_close(optimizer.state_dict(), expected, rtol=0, atol=0)
            torch.testing.assert_close(model.state_dict(), Model().state_dict(), rtol=0, atol=0)
    sparse = rd.optim.RowWiseAdagrad(rd.ShardedEmbedding([9], 2).parameters(), lr=rd.rank())
    rd.broadcast_optimizer_state(sparse, 1)
    assert sparse.param_groups[0]["lr"] == 1


def test_every_hyperparameter_and_all_state_arrive_and_no_weight_moves():
    on_ranks("1x2", load_on_the_root_alone)


def stepped_adam(rank):
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())
    sum(each.sum() * (rank + 1) for each in model.parameters()).backward()
    optimizer.step()
    return optimizer, optimizer.state[model.words.weight]


def overwrite_state():
    for oddity in (None, "shared", "expanded", "hooked", "unpicklable", "another rate"):
        (optimizer, state), loads, is_odd = stepped_adam(rd.rank()), [], rd.rank() == 2
        if is_odd and oddity == "shared":
            state["exp_avg_sq"] = state["exp_avg"]
        elif is_odd and oddity == "expanded":
            state["exp_avg"] = torch.zeros(()).expand_as(state["exp_avg"])
        elif is_odd and oddity == "hooked":
            optimizer.register_load_state_dict_post_hook(loads.append)
        elif is_odd and oddity == "unpicklable":
            state["lock"] = threading.Lock()
        elif is_odd and oddity:
            optimizer.param_groups[0]["lr"] = 9
        rd.broadcast_optimizer_state(optimizer, 1)
        torch.testing.assert_close(optimizer.state_dict(), stepped_adam(1)[0].state_dict(), rtol=0, atol=0)
        is_in_place = optimizer.state_dict()["state"][0]["exp_avg"] is state["exp_avg"]
        assert is_in_place == (not (is_odd and oddity)) and len(loads) == (is_odd and oddity == "hooked")
    optimizer.param_groups[0]["lock"] = threading.Lock()
    with pytest.raises(rd.HorovodInternalError, match=r"rank 1 could not pickle its state: .*lock"):
        rd.broadcast_optimizer_state(optimizer, 1)
    assert gc.isenabled()


class Drawing(torch.optim.SGD):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.rate = float(self.param_groups[0]["lr"])


def send_derived_state():
    for seeds in (None, [0, 0], [0, 1]):
        optimizer = Drawing([weight := nn.Parameter(torch.ones(1))], lr=torch.tensor(1.0 + rd.rank()))
        optimizer.rate = 1.0 + rd.rank()
        if seeds:
            optimizer.state[weight]["draws"] = torch.Generator().manual_seed(seeds[rd.rank()])
            torch.rand(rd.rank(), generator=optimizer.state[weight]["draws"])
        rd.broadcast_optimizer_state(optimizer, 0)
        assert optimizer.rate == 1
        if seeds:
            assert optimizer.state[weight]["draws"].get_state().equal(torch.Generator().manual_seed(0).get_state())


def test_objects_within_the_state_and_what_is_derived_from_it_follow_the_root():
    on_ranks("1x2", send_derived_state)


def test_state_that_differs_only_in_its_values_is_overwritten_where_it_is():
    on_ranks("1x3", overwrite_state)


def normalise_together():
    counts = [3, 0, 1, 6][: rd.size()]
    for shape, options, dtype in [
        ((5, 3, 2), {}, torch.float32),
        ((5,), {"momentum": None, "affine": False}, torch.float64),
        ((5, 7), {"track_running_stats": False}, torch.float32),
        ((5, 3, 2), {}, torch.bfloat16),
    ]:
        torch.manual_seed(0)
        reference = (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(5, **options).double()
        for each in reference.parameters():
            nn.init.normal_(each)
        layer = rd.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(copy.deepcopy(reference)))
        layer.to(torch.promote_types(dtype, torch.float32))
        tolerance = {torch.float32: 2e-3, torch.float64: 1e-8, torch.bfloat16: 0.05}[dtype]

        def close(actual, expected, tolerance=tolerance):
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)

        for _ in range(2):
            offset = 1 if dtype == torch.bfloat16 else 300  # Squares in float32 would lose the variance.
            whole = (torch.randn(sum(counts), *shape) + offset).to(dtype).double().requires_grad_()
            weights = torch.randn(whole.shape).to(dtype)
            mine = whole.detach().split(counts)[rd.rank()].to(dtype).requires_grad_()
            output, expected = layer(mine), reference(whole)
            close(output, expected.split(counts)[rd.rank()])
            (output * weights.split(counts)[rd.rank()]).sum().backward()
            (expected * weights).sum().backward()
            close(mine.grad, whole.grad.split(counts)[rd.rank()])
        for ours, theirs in zip(layer.parameters(), reference.parameters(), strict=True):
            close(rd.allreduce(ours.grad, op=rd.Sum), theirs.grad)
        close(layer[0].state_dict(), reference.state_dict())
        if rd.rank() == 0:  # Evaluation needs no other rank.
            close(layer.eval()(mine), reference.eval()(mine.double()))


@pytest.mark.parametrize("layout", ["1x1", "2x2"])
def test_sync_batch_norm_is_batch_norm_over_all_ranks_batches(layout):
    on_ranks(layout, normalise_together)


def compile_the_whole_step():
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    model = rd.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference))
    optimizer = rd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model.named_parameters())
    plain, graphs = torch.optim.SGD(reference.parameters(), lr=0.1), []

    def step(model, optimizer, x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return rd.allreduce(loss.detach()) + rd.allgather(x).sum() * 0

    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    for batch in torch.randn(12, 2, 8, 4):
        torch.testing.assert_close(
            compiled(model, optimizer, batch[rd.rank()]), step(reference, plain, batch.view(16, 4))
        )
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert graphs


def test_a_compiled_training_step_matches_one_process():
    on_ranks("1x2", compile_the_whole_step, cores=4)
