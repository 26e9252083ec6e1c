"""Decides which gradients travel together."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from roundel.comm.ops.parts import fuse
from roundel.optim.groups import are_names, choose, in_backward_order

BUCKET_BYTES = 16 << 20

Groups = int | Sequence[Iterable[torch.Tensor]] | Sequence[str]


def read_groups(
    groups: Groups | None, parameters: Sequence[torch.Tensor], names: Mapping[int, str]
) -> list[list[torch.Tensor]]:
    """A number cuts the parameters into that many runs, of which the earlier are the longer. `names` are by id."""
    if groups is None:
        return []
    if are_names(groups):
        if not names:
            raise ValueError("groups of names need named_parameters=model.named_parameters()")
        ids, trained = list(names), {id(each): each for each in parameters}
        chosen = in_backward_order(choose(groups, list(names.values())))  # type: ignore[arg-type]
        return [[trained[ids[at]] for at in group if ids[at] in trained] for group in reversed(chosen)]
    if not isinstance(groups, list | tuple):
        count = operator.index(groups)  # type: ignore[arg-type]
        if count < 0:
            raise ValueError(f"groups is {count}, but it must be a positive number or a list of lists of parameters")
        runs = np.array_split(np.arange(len(parameters)), count) if count else []
        return [[parameters[position] for position in run.tolist()] for run in runs]
    if any(isinstance(group, torch.Tensor) for group in groups):
        raise ValueError("groups must be a list of lists of parameters, not a list of parameters")
    lists = [list(group) for group in groups]
    members = [each for group in lists for each in group]
    if not all(isinstance(each, torch.Tensor) for each in members) or len(set(map(id, members))) < len(members):
        raise ValueError("groups must hold parameters, and each of them once")
    return lists


def plan_buckets(parameters: Sequence[torch.Tensor], groups: list[list[torch.Tensor]]) -> Iterator[list[torch.Tensor]]:
    """Each group is a bucket. The other parameters fill buckets from the last on, as backward does."""
    left = {id(each): each for each in parameters}
    for group in reversed(groups):
        yield from fuse([left.pop(id(each)) for each in reversed(group) if id(each) in left])
    yield from fuse(reversed(left.values()), BUCKET_BYTES)
