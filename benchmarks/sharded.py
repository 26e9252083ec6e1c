"""Tables on 2 ranks of one pod, beside TorchRec and a replicated table under Horovod; and a rank's memory."""

import dataclasses
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import harness, peers
from benchmarks.embedding import SLOTS, Case, Contestant, as_step, draw_batches, with_roundel, with_torch

RANKS = 2
CASES = [
    Case(batch // RANKS, keys, optimizer)
    for batch in (65_536, 4096)
    for keys, optimizer in [("Zipf", "SGD"), ("Zipf", "row-wise Adagrad"), ("uniform", "SGD")]
]
WHOLE_MODEL = Case(4096 // RANKS)


def with_torchrec(case: Case, batches: list[torch.Tensor]) -> Contestant:
    import torchrec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.distributed import sharding_plan as plans
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    names = [f"slot{slot}" for slot in range(SLOTS)]
    configs = [
        torchrec.EmbeddingBagConfig(rows, case.dim, name, feature_names=[name])
        for name, rows in zip(names, case.slots, strict=True)
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    optimizer = EmbOptimType.EXACT_SGD if case.optimizer == "SGD" else EmbOptimType.EXACT_ROWWISE_ADAGRAD
    sharder = EmbeddingBagCollectionSharder(fused_params={"optimizer": optimizer, "learning_rate": 0.01})
    by_row = os.environ["PLAN"] == "row"
    ways = {name: plans.row_wise() if by_row else plans.table_wise(slot % RANKS) for slot, name in enumerate(names)}
    plan = plans.construct_module_sharding_plan(
        tables, ways, sharder, local_size=RANKS, world_size=RANKS, device_type="cpu"
    )
    for placement in plan.values():  # On a CPU it would choose the dense kernel, which updates nothing.
        placement.compute_kernel = "fused"
    model = torchrec.distributed.DistributedModelParallel(
        tables, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )
    lengths = torch.ones(case.batch * SLOTS, dtype=torch.int32)
    inputs = [torchrec.KeyedJaggedTensor(names, keys.transpose(0, 1).reshape(-1), lengths=lengths) for keys in batches]
    return lambda keys: model(keys).wait().values(), inputs, None


def build(library: str, api: Any, case: Case) -> Contestant | None:
    batches = draw_batches(case, seed=api.get_rank() if library == "gloo" else api.rank())
    if library != "horovod":
        return (with_roundel if library == "roundel" else with_torchrec)(case, batches)
    if not (plain := with_torch(case, batches)):
        return None
    table, inputs, optimizer = plain
    return table, inputs, api.DistributedOptimizer(optimizer, sparse_as_dense="DENSE" in os.environ)


def whole_model(
    library: str, api: Any, lookup: Callable[[Any], torch.Tensor], inputs: list[Any], sparse: Any
) -> Callable[[], None]:
    """A DLRM: the dot products of all pairs of vectors, under an MLP."""
    batch, dim = WHOLE_MODEL.batch, WHOLE_MODEL.dim
    first, second = torch.triu_indices(SLOTS + 1, SLOTS + 1, 1)

    class Dense(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, dim), nn.ReLU())
            self.top = nn.Sequential(nn.Linear(len(first), 128), nn.ReLU(), nn.Linear(128, 1))

        def forward(self, counts: torch.Tensor, vectors: torch.Tensor) -> Any:
            vectors = torch.cat([self.bottom(counts).unsqueeze(1), vectors.view(batch, SLOTS, dim)], 1)
            return self.top((vectors @ vectors.mT).flatten(1).index_select(1, first * (SLOTS + 1) + second))

    model: nn.Module = Dense()
    dense, counts, stream = torch.optim.SGD(model.parameters(), 1e-4), torch.randn(batch, 13), itertools.cycle(inputs)
    if library == "gloo":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        dense = api.DistributedOptimizer(dense, model.named_parameters())

    def step() -> None:
        model(counts, lookup(next(stream))).square().mean().backward()
        for optimizer in filter(None, (sparse, dense)):
            optimizer.step()
            optimizer.zero_grad()

    return step


def label(case: Case) -> str:
    return f"{case.batch * RANKS:,}, {case.keys}, {case.optimizer}"


def measure(library: str) -> None:
    api, timings = peers.connect(library), {}
    for case in CASES:
        if contestant := build(library, api, case):
            timings[label(case)] = harness.median_seconds(as_step(*contestant), 5 if case.batch > 10_000 else 16)
    contestant = build(library, api, WHOLE_MODEL)
    assert contestant
    timings[f"Whole DLRM: {label(WHOLE_MODEL)}"] = harness.median_seconds(whole_model(library, api, *contestant), 16)
    harness.report(timings)


def measure_memory(rows: str, batch: str, hashed: str) -> None:
    """In units of a million bytes: this rank's share of the weights and of Adagrad's sums, and its peak growth."""
    api, case = (
        peers.connect("roundel"),
        Case(int(batch) // RANKS, "uniform", "Adagrad", int(rows), hashed=hashed == "True"),
    )
    as_step(*with_roundel(Case(8, rows=8), draw_batches(Case(8, rows=8))))()  # torch imports much at a first step.
    before = harness.resident_bytes("VmRSS")
    keys = torch.arange(api.rank(), case.rows, RANKS)[:, None, None].expand(-1, SLOTS, 1)
    table, _, optimizer = with_roundel(case, [keys[:1]])
    for some in keys.split(case.batch):  # Every row is trained.
        as_step(table, [some], optimizer)()
    growth = harness.resident_bytes("VmHWM") - before
    harness.report({"share": 2 * case.rows * SLOTS * case.dim * 4 / RANKS / 1e6, "peak": growth / 1e6})


def main() -> None:
    tuned, calm = harness.TUNED_ALLOCATOR, peers.TORCH_GLOO[1].env
    contestants = {
        "Roundel": peers.ROUNDEL,
        "TorchRec": [
            peers.Setting("gloo", {**tuned, **calm, **peers.FOR_FBGEMM, "PLAN": plan}) for plan in ("table", "row")
        ],
        "Horovod": [
            dataclasses.replace(peers.HOROVOD_MPI[2], env={**tuned, **calm, **dense}) for dense in ({}, {"DENSE": "1"})
        ],
    }
    ours, *others = peers.race("sharded", contestants, (1, RANKS)).values()
    rows: list[list[str | float]] = [[case, time] for case, time in ours.items()]
    for row, theirs in itertools.product(rows, others):
        row += [theirs[case], harness.gain(ours[case], theirs[case])] if (case := str(row[0])) in theirs else ["", ""]
    harness.print_table(
        "Sharded step, milliseconds",
        ["Global batch, keys, optimizer", "Roundel", "TorchRec", "Speed-up", "Horovod", "Speed-up"],
        rows,
    )

    rows = []
    for hashed, count, batch in itertools.product((False, True), (66_835, 668_350), (4096, 40_960)):
        found = harness.launch("sharded", str(count), str(batch), str(hashed), processes=RANKS)
        rows.append(
            [f"{count * SLOTS:,}{', hashed' * hashed}", f"{batch:,}", f"{found['share']:,.0f}", f"{found['peak']:,.0f}"]
        )
    harness.print_table("A rank's memory, MB", ["Rows", "Global batch", "Its share", "Its peak"], rows)


if __name__ == "__main__":
    measure_memory(*sys.argv[1:]) if sys.argv[2:] else measure(sys.argv[1]) if sys.argv[1:] else main()
