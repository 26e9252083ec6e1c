"""Trains a DLRM: 26 embedding tables sharded across the ranks, under dense layers that every rank has a copy of."""

import argparse
import sys
import time
from pathlib import Path

import torch
from clicks import DENSE_FEATURES, Clicks, DataError, generate, read_criteo
from torch import nn

import roundel.torch as rd

DIM = 32


class DLRM(nn.Module):
    def __init__(self, rows: list[int]) -> None:
        super().__init__()
        vectors = len(rows) + 1
        self.table = rd.ShardedEmbedding(rows, DIM)
        self.bottom = nn.Sequential(nn.Linear(DENSE_FEATURES, 64), nn.ReLU(), nn.Linear(64, DIM), nn.ReLU())
        above, beside = torch.triu_indices(vectors, vectors, offset=1)
        self.pairs = above * vectors + beside
        self.top = nn.Sequential(
            nn.Linear(DIM + len(self.pairs), 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, clicks: Clicks) -> torch.Tensor:
        dense = self.bottom(clicks.dense)
        vectors = torch.cat([dense.unsqueeze(1), self.table(clicks.keys)], dim=1)
        interactions = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        logits: torch.Tensor = self.top(torch.cat([dense, interactions], dim=1))
        return logits.squeeze(1)


@torch.no_grad()
def held_out_auc(model: DLRM, held_out: Clicks, batch_size: int, bins: int = 1 << 16) -> float:
    """The ranks share out the rows, and add up how many clicks and non-clicks fell on each score."""
    counts = torch.zeros(2 * bins, dtype=torch.float64)
    for start in range(0, len(held_out), batch_size):
        mine = held_out[start + rd.rank() : start + batch_size : rd.size()]
        scores = (model(mine).sigmoid() * (bins - 1)).long()
        counts += torch.bincount(mine.labels.long() * bins + scores, minlength=2 * bins)
    misses, clicks = rd.allreduce(counts, op=rd.Sum).view(2, bins)
    return float((clicks * (misses.cumsum(0) - misses / 2)).sum() / (clicks.sum() * misses.sum()))


def say(message: str) -> None:
    if rd.rank() == 0:
        print(message)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a Criteo-format file (default: generated clicks)")
    parser.add_argument("--steps", type=int, help="default: 400, or one pass over --data")
    parser.add_argument("--batch-size", type=int, default=2048, help="over all ranks")
    parser.add_argument("--checkpoint-every", type=int, default=200)
    args = parser.parse_args()

    rd.init()
    if args.batch_size < rd.size():
        parser.error(f"--batch-size must be at least the number of ranks, {rd.size()}")
    try:
        data = read_criteo(args.data) if args.data else generate()
    except (DataError, OSError) as error:
        sys.exit(f"{args.data}: {error}")
    steps = args.steps or (-(-len(data.training) // args.batch_size) if args.data else 400)

    torch.manual_seed(0)
    model = DLRM(data.rows)
    sparse, dense = rd.split_parameters(model)
    sparse_opt = rd.optim.RowWiseAdagrad(sparse, lr=0.05)
    dense_opt = rd.DistributedOptimizer(torch.optim.Adam(dense, lr=2e-3), model.named_parameters())
    rd.broadcast_parameters(model.state_dict(), root_rank=0)

    checkpoints = rd.Checkpointer(
        model=model, sparse_opt=sparse_opt, dense_opt=dense_opt, data=data, every=args.checkpoint_every
    )
    first = checkpoints.restore()
    say(
        f"{sum(data.rows):,} rows of {DIM} on {rd.size()} ranks; "
        + (f"resuming at step {first}" if first else "starting")
    )
    started = time.perf_counter()
    for step in range(first, steps):
        # A step's batch does not depend on the number of ranks, so neither does the result.
        batch = data.batch(step, range(rd.rank(), args.batch_size, rd.size()), args.batch_size)
        total = nn.functional.binary_cross_entropy_with_logits(model(batch), batch.labels, reduction="sum")
        loss = total * rd.size() / args.batch_size
        sparse_opt.zero_grad()
        dense_opt.zero_grad()
        loss.backward()
        sparse_opt.step()
        dense_opt.step()
        rd.progress(samples=len(batch), loss=loss)
        done, rate = step + 1, (step + 1 - first) * args.batch_size / (time.perf_counter() - started)
        if done % 25 == 0 or done == steps:
            say(f"step {done}/{steps}  loss {rd.allreduce(loss.detach()):.4f}  {rate:,.0f} samples/s")
        if not checkpoints.step(done) and done == steps:
            checkpoints.save(done)

    say(f"AUC {held_out_auc(model, data.held_out, args.batch_size):.4f} on {len(data.held_out):,} held-out rows")
    say(f"checkpoint: {checkpoints.latest}")


if __name__ == "__main__":
    main()
