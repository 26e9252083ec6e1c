"""Roundel for PyTorch. Where a name is Horovod's, it means what it means there."""

from roundel.checkpoint.checkpointer import Checkpointer
from roundel.checkpoint.manifest import CheckpointError
from roundel.comm.collectives import ReduceOp
from roundel.comm.engine import init, is_initialized, shutdown
from roundel.comm.errors import HorovodInternalError
from roundel.embedding.shard import Shard
from roundel.telemetry import progress
from roundel.torch import optim
from roundel.torch.collectives import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    barrier,
    broadcast,
    broadcast_,
    broadcast_parameters,
    poll,
    synchronize,
)
from roundel.torch.embedding import ShardedEmbedding, split_parameters
from roundel.torch.optimizer import DistributedOptimizer
from roundel.torch.ranks import cross_rank, cross_size, local_rank, local_size, rank, size

Average, Sum, Min, Max, Product = ReduceOp.Average, ReduceOp.Sum, ReduceOp.Min, ReduceOp.Max, ReduceOp.Product

__all__ = [
    "Average", "CheckpointError", "Checkpointer", "DistributedOptimizer", "HorovodInternalError", "Max", "Min",
    "Product", "ReduceOp", "Shard", "ShardedEmbedding", "Sum", "allreduce", "allreduce_", "allreduce_async",
    "allreduce_async_", "barrier", "broadcast", "broadcast_", "broadcast_parameters", "cross_rank", "cross_size",
    "init", "is_initialized", "local_rank", "local_size", "optim", "poll", "progress", "rank", "shutdown", "size",
    "split_parameters", "synchronize",
]  # fmt: skip
