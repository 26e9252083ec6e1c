"""A sharded table: the lookup, and the way of its gradient back to the rows' owners."""

import copy
import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from roundel.comm import buffers, engine
from roundel.comm.matching import Announcement
from roundel.comm.ops import join, moves
from roundel.comm.ops.collective import Collective
from roundel.comm.ops.terms import abridge, name_dtype
from roundel.comm.transports.interfaces import Transport
from roundel.embedding import exchange, streams
from roundel.embedding.exchange import Entries, Route
from roundel.embedding.kernels import MISSING, NO_ROW, NONE_BAD, Groups, Sums
from roundel.embedding.keys import Counts, Keys
from roundel.embedding.shard import Shard
from roundel.embedding.store import Store

_GATHER_BYTES = 64 << 20

_numbers = itertools.count()


@dataclass(frozen=True)
class Lookup:
    """What the gradient needs to know of a lookup. The owners remember nothing, so one may be dropped at any time."""

    groups: Groups
    bag: int | torch.Tensor  # How many keys each output row has, or each key's output row.
    weights: torch.Tensor | None


class Gradient(NamedTuple):
    """One row of the sums for each of the distinct keys."""

    keys: torch.Tensor
    counts: Counts
    sums: Sums
    rows: torch.Tensor | None  # In the shard, if all were there.
    arrangement: int  # The store's, then.


class Table:
    """Ranks pair their tables up by the order in which they made them."""

    def __init__(self, shard: Shard, *, output_dtype: torch.dtype, averages: bool, name: str | None = None) -> None:
        self.shard, self.output_dtype, self.averages = shard, output_dtype, averages
        self.store: Store = shard.store
        self.layout, self.dim = shard.layout, shard.values.shape[1]
        self.is_direct = self.layout.ranks == 1 and not self.layout.hashed  # A lookup needs no distinct keys.
        self.name = name or f"table {next(_numbers)}"
        self._copies = itertools.count(1)
        self.gradient: Gradient | None = None
        self._arrived: list[tuple[Groups, Sums]] = []  # A single rank's gradients have nowhere to travel.
        self._travelling: list[Collective[Entries]] = []
        self._announcements: dict[bool, Announcement] = {}
        join.servers["lookup", self.name] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        """A copy is numbered apart, so that one rank may make one for itself."""
        name = f"{self.name} copy {next(self._copies)}"
        return Table(copy.deepcopy(self.shard, memo), output_dtype=self.output_dtype, averages=self.averages, name=name)

    def convert(self, device: torch.device, dtype: torch.dtype, output_dtype: torch.dtype) -> None:
        if device != self.store.device:
            self.store.move(device)
            self.gradient = None
        if dtype != self.shard.values.dtype:
            self.shard.values = self.shard.copy_values(dtype=dtype)
        self.output_dtype = output_dtype
        self._announcements.clear()

    def describe(self) -> str:
        return self.layout.describe(self.dim * self.shard.values.element_size())

    def lookup(
        self,
        keys: Keys,
        weights: torch.Tensor | None,
        shape: Sequence[int],
        *,
        pooled: bool,
        training: bool,
        tracked: bool,
    ) -> tuple[torch.Tensor, Lookup | None]:
        """Collective. Gives [*shape, dim], a row for each bag or else for each key, and if `tracked` the way back.

        A key that a hashed table lacks gives its first values in `training`, and otherwise zeros.
        """
        kernels = self.store.kernels
        if self.is_direct:
            source, groups = self.shard.values, kernels.group(keys, with_index=False) if tracked else None
            index, bad = (self.store.locate(keys), groups.bad) if groups else kernels.locate_checking(keys)
            if bad != NONE_BAD:
                raise IndexError(self._complain(keys, bad))
        else:
            groups = kernels.group(keys, with_index=True)
            assert groups.numbers is not None
            source, index = self._fetch(groups, self._complain(keys, groups.bad), training), groups.numbers
        bags = Keys(index, *keys[1:]) if pooled else Keys(index, index.numel(), 1)
        output = kernels.sum_bags(source, bags, weights, kernels.empty(*shape, self.dim, dtype=self.output_dtype))
        return output, self.way_back(keys, weights, groups, pooled=pooled) if tracked else None

    def way_back(self, keys: Keys, weights: torch.Tensor | None, groups: Groups | None, *, pooled: bool) -> Lookup:
        """Without the lookup's groups, it finds them."""
        groups = groups._replace(numbers=None) if groups else self.store.kernels.group(keys, with_index=False)
        return Lookup(groups, 1 if not pooled else keys.bag if keys.offsets is None else keys.bag_numbers(), weights)

    def send_gradient(self, lookup: Lookup, gradient: torch.Tensor) -> None:
        """Starts the gradient of a lookup's output on its way, and does not wait. `collect_gradient` must follow."""
        if gradient.device != self.store.device:
            raise RuntimeError(f"{self.name} was moved to {self.store.device} between a lookup and its backward")
        if not gradient.is_contiguous() or gradient._is_zerotensor() or gradient.is_neg():  # Or it has no memory.
            gradient = buffers.empty_for(gradient, *gradient.shape).copy_(gradient)
        groups, ranks = lookup.groups, self.layout.ranks
        add_up = functools.partial(
            self.store.kernels.sum_groups, gradient, groups, bag=lookup.bag, weights=lookup.weights
        )
        if ranks == 1:
            self._arrived.append((groups, add_up(counted=len(groups.keys))))
        else:
            sums = add_up(scale=1 / ranks if self.averages else 1, dtype=self._gradient_dtype)
            self._send(Entries(groups.keys, groups.counts, sums.values))

    @property
    def gradients_sent(self) -> int:
        return len(self._travelling) + len(self._arrived)

    def collect_gradient(self, *, most_sent: int, keep: float) -> None:
        """Collective. Sets `gradient` to `keep` times itself, plus what the ranks have sent.

        `most_sent` is the largest `gradients_sent` of any rank. A hashed table must have room for the new keys.
        """
        for _ in range(most_sent - self.gradients_sent):
            self._send(self._nothing())
        earlier, self.gradient = self.gradient if keep else None, None
        arrived, travelling, self._arrived, self._travelling = self._arrived, self._travelling, [], []
        if len(arrived) == 1 and earlier is None:
            self._keep(*arrived[0])
            return
        parts = [_scaled(earlier, keep)] if earlier else []
        parts += [Entries(groups.keys, groups.counts, sums.values) for groups, sums in arrived]
        self._add_up(parts + [each.wait() for each in travelling])

    def combine_gradients(self, gradients: Sequence[Gradient], factors: Sequence[float]) -> None:
        """Collective. Sets `gradient` to the weighted sum of earlier ones, which it uses up."""
        self._add_up(list(map(_scaled, gradients, factors)))

    def drop_what_was_sent(self) -> None:
        travelling, self._arrived, self._travelling = self._travelling, [], []
        for each in travelling:
            each.wait()

    def rows_to_update(self) -> tuple[torch.Tensor, Sums]:
        """Only now does a hashed table add the gradient's new keys."""
        if self.gradient is None:
            keys, _, values = self._nothing()
            return keys, Sums(values.float())
        keys, counts, sums, rows, arrangement = self.gradient
        if rows is None or arrangement != self.store.arrangement:
            rows = self.store.claim(Keys.in_runs(keys, counts))
        return rows, sums

    def gather(self) -> torch.Tensor:
        """Collective. Gives every rank the whole of a fixed table, on the CPU."""
        if self.layout.hashed:
            raise TypeError("a hashed table's keys have no order to lay them out in: use export_rows()")
        whole, at = buffers.lasting(*self.shard.whole_shape, dtype=self.shard.values.dtype), 0
        for rows in streams.read(self.shard, _GATHER_BYTES):
            whole[at : (at := at + len(rows.values))] = rows.values
        moves.broadcast(engine.world(), [whole], 0).run()
        return whole

    def stand_in(self, announcement: Announcement) -> Collective[Any]:
        """Serves the other ranks' lookup while this one has joined."""
        training = bool(announcement.terms["training"])
        if self._announce(training).terms != announcement.terms:
            raise ValueError(f"{self.name} is {self._announce(training).terms} here, but not on the other ranks")
        keys, counts, _ = self._nothing()
        return self._ask(announcement, keys, counts, training)

    def _add_up(self, parts: list[Entries]) -> None:
        keys, counts, values = exchange.concatenate(parts)
        groups = self.store.kernels.group(Keys.in_runs(keys, counts), with_index=False)
        replicas = int(groups.counts[-1].sum()) if self.store.rank else 0  # They count once in the norm.
        self._keep(groups, self.store.kernels.sum_groups(values, groups, counted=len(groups.keys) - replicas))

    def _keep(self, groups: Groups, sums: Sums) -> None:
        rows = self.store.check_room(Keys.in_runs(groups.keys, groups.counts))
        self.gradient = Gradient(groups.keys, groups.counts, sums, rows, self.store.arrangement)

    @property
    def _gradient_dtype(self) -> torch.dtype:
        """A hot key's sum could overflow float16."""
        return torch.float32 if self.output_dtype == torch.float32 else torch.bfloat16

    def _nothing(self) -> Entries:
        counts, empty = np.zeros((self.layout.ranks + 1, len(self.layout.rows)), np.int64), self.store.kernels.empty
        return Entries(empty(0, dtype=torch.int64), counts, empty(0, self.dim, dtype=self._gradient_dtype))

    def _complain(self, keys: Keys, position: int) -> str:
        if position == NONE_BAD:
            return ""
        slot = int(keys.bag_numbers()[position]) % len(self.layout.rows)
        return (
            f"{self.name}: rank {self.store.rank} looked up key {int(keys.values[position])} in slot {slot}, "
            f"which has keys 0 to {self.layout.rows[slot] - 1}{' (and -1 for padding)' * self.store.padded}"
        )

    def _announce(self, training: bool) -> Announcement:
        if training not in self._announcements:
            store = self.store
            terms = {
                "kind": "lookup",
                "rows": abridge(list(self.layout.rows)),
                "dim": self.dim,
                "seed": store.seed,
                "owners": abridge(list(self.layout.owners)),
                "initializer": abridge(
                    json.dumps([(each.is_normal, each.centre, each.spread) for each in store.initializers])
                ),
                "dtypes": f"{name_dtype(self.shard.values.dtype)} and {name_dtype(self.output_dtype)}",
                "device": store.device.type,
                "hashed": self.layout.hashed,
                "padded": store.padded,
                "gradient_reduction": "mean" if self.averages else "sum",
                "training": training and self.layout.hashed,
            }
            self._announcements[training] = Announcement(self.name, terms, joinable=True)
        return self._announcements[training]

    def _fetch(self, groups: Groups, complaint: str, training: bool) -> torch.Tensor:
        """Gives the rows of distinct keys, or raises any rank's complaint on every rank."""
        if self.layout.ranks == 1:
            return self._serve(Keys.in_runs(groups.keys, groups.counts), training)
        announcement = self._announce(training)
        announcement = dataclasses.replace(announcement, note=complaint) if complaint else announcement
        result = self._ask(announcement, groups.keys, groups.counts, training).run()
        if isinstance(result, str):
            raise IndexError(result)
        return result

    def _ask(
        self, announcement: Announcement, keys: torch.Tensor, counts: Counts, training: bool
    ) -> Collective[torch.Tensor | str]:
        world, rows = engine.world(), self.store.kernels.empty(len(keys), self.dim, dtype=self.output_dtype)

        def move(transport: Transport, complaints: list[str]) -> torch.Tensor | str:
            if any(complaints):
                return next(filter(None, complaints))
            route = Route(world, transport, counts)
            route.back(self._serve(Keys.in_runs(route.forward(keys), route.counts), training), rows)
            if route.length < len(keys):
                self._serve(Keys.in_runs(keys[route.length :], counts[-1]), training, rows[route.length :])
            return rows

        return Collective(world, announcement, [keys, rows], move)

    def _serve(self, keys: Keys, training: bool, out: torch.Tensor | None = None) -> torch.Tensor:
        kernels, count = self.store.kernels, len(keys.values)
        index = self.store.locate(keys)
        out = kernels.empty(count, self.dim, dtype=self.output_dtype) if out is None else out
        if not (training and self.layout.hashed):
            return kernels.sum_bags(self.shard.values, Keys(index, count, 1), None, out)
        dtype = self.shard.values.dtype  # First values are rounded as they will be when they are stored.
        rows = out if out.dtype == dtype else kernels.empty(count, self.dim, dtype=dtype)
        kernels.sum_bags(self.shard.values, Keys(index, count, 1), None, rows)
        kernels.initialise(keys, torch.arange(count, device=index.device).where(index == MISSING, NO_ROW), rows)
        return out if rows is out else out.copy_(rows)

    def _send(self, entries: Entries) -> None:
        world = engine.world()

        def move(transport: Transport, _: list[str]) -> Entries:
            route = Route(world, transport, entries.counts, with_replicas=True)
            return Entries(route.forward(entries.keys), route.counts, route.forward(entries.values))

        announcement = Announcement(f"{self.name} gradient", {"kind": "backward"})
        collective = Collective(world, announcement, [entries.keys, entries.values], move)
        self._travelling.append(collective.start(at_once=world.gains_from_overlap(on_cuda=entries.keys.is_cuda)))


def _scaled(gradient: Gradient, factor: float) -> Entries:
    return Entries(gradient.keys, gradient.counts, gradient.sums.values.mul_(factor))
