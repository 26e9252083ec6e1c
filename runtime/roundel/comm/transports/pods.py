"""The channel and the CPU transport of ranks in several pods: shared memory within each, the network between them.

A *lane* is the ranks that have one local rank, one in each pod. Each value crosses the network once per pod, and the
lanes share that work.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Concatenate

import torch
import torch.distributed as dist

from roundel._native import Combine, PeerLost
from roundel.comm import buffers
from roundel.comm.errors import RankLostError
from roundel.comm.members import Members
from roundel.comm.settings import count_cores
from roundel.comm.transports.gloo import Gloo
from roundel.comm.transports.interfaces import Finish, Tensors, complete
from roundel.comm.transports.mesh import Mesh
from roundel.comm.transports.packing import count, share_out
from roundel.comm.transports.relay import Relay
from roundel.comm.transports.shared_memory import SharedMemory
from roundel.comm.transports.tree import Tree

NETWORKS: dict[str, type[Mesh] | type[Gloo]] = {"tcp": Mesh, "gloo": Gloo}

_CONNECTED_AT_ONCE = 64  # More ranks connect each to each only if an alltoall needs it.
_SHARED_OUT_BYTES = 32 << 10  # A smaller allreduce takes the first lane alone.
_RELAYED_BYTES = 1 << 20  # In a lane. Less is over before a second thread has woken.


def _naming_the_lost[**P, T](method: Callable[Concatenate["Pods", P], T]) -> Callable[Concatenate["Pods", P], T]:
    """A rank that breaks off may only be passing a failure on. The tree knows the first."""

    def guarded(self: "Pods", /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(self, *args, **kwargs)
        except RuntimeError as error:
            self._release_others(str(error))  # One of them may be the lost rank's neighbour in the tree.
            if cause := self._tree.find_cause(0.2 if isinstance(error, PeerLost) else 2):
                raise RankLostError(cause) from error
            raise

    return guarded


class Pods:
    def __init__(self, store: dist.Store, members: Members, *, pod_size: int, network: str, timeout: float) -> None:
        self._pod_size = pod_size
        self._lane = members.index % pod_size
        self._tree = Tree(dist.PrefixStore("tree", store), members, timeout=timeout)
        connect = functools.partial(NETWORKS[network], timeout=timeout)
        lane = members.only(slice(self._lane, None, pod_size))
        self._across = connect(dist.PrefixStore(f"lane/{self._lane}", store), lane)
        self._networks = [self._across]  # The last reaches every rank, for alltoall, once `_connect_all` is None.
        self._connect_all: Callable[[], Mesh | Gloo] | None = None
        self._pod: SharedMemory | None = None
        if pod_size > 1:
            first = members.index - self._lane
            self._pod = SharedMemory(store, members.only(slice(first, first + pod_size)), timeout=timeout)
            self._connect_all = functools.partial(connect, dist.PrefixStore("everyone", store), members)
        if members.size <= _CONNECTED_AT_ONCE:
            self._everyone()
        self._relay = Relay()

    def exchange(self, message: bytes, waiting: Callable[[], None]) -> list[bytes]:
        return self._tree.exchange(message, waiting)

    def abandon(self, reason: str) -> None:
        self._tree.abandon(reason)
        self._release_others(reason)

    def hang_up(self) -> None:
        for link in (self._tree, self._pod, *self._networks):
            if link:
                link.hang_up()

    def close(self) -> None:
        self._relay.close()
        for network in self._networks:
            network.close()

    @_naming_the_lost
    def allreduce(self, sent: Tensors, received: Tensors, combine: Combine, scale: float) -> Finish:
        if self._pod is None:
            self._across.allreduce(sent, received, combine, scale)
            return None
        size = count(sent) * sent[0].element_size()
        if size < _SHARED_OUT_BYTES:
            self._pod.allreduce(sent, received, combine, scale)
            if self._lane == 0:
                self._idle_lane().allreduce(received, received, combine, 1)
            self._pod.broadcast(received, 0)
            return None
        shares = share_out(sent, self._pod_size)
        results = shares if received is sent else share_out(received, self._pod_size)
        mine = results[self._lane]
        self._pod.reducescatter(shares, mine, combine, scale)
        if size < _RELAYED_BYTES * self._pod_size:
            self._idle_lane().allreduce(mine, mine, combine, 1)
            self._pod.allgather(mine, results)
            return None
        crossing: Finish = None
        if count_cores() >= 2 * self._pod_size:
            crossing = self._relay.start(functools.partial(self._across.allreduce, mine, mine, combine, 1))
        else:  # A second thread would only take turns with this one.
            self._idle_lane().allreduce(mine, mine, combine, 1)
        return functools.partial(self._finish_allreduce, self._pod, crossing, results)

    @_naming_the_lost
    def reducescatter(self, sent: Sequence[Tensors], received: Tensors, combine: Combine, scale: float) -> None:
        if self._pod:
            sizes = [count(part) for part in sent[self._lane :: self._pod_size]]
            flat = buffers.empty_for(received[0], sum(sizes))
            self._pod.reducescatter(self._by_lane(sent), [flat], combine, scale)
            sent, scale = [[part] for part in flat.split_with_sizes(sizes)], 1
        self._idle_lane().reducescatter(sent, received, combine, scale)

    @_naming_the_lost
    def allgather(self, sent: Tensors, received: Sequence[Tensors]) -> None:
        self._idle_lane().allgather(sent, received[self._lane :: self._pod_size])
        if self._pod:
            lanes = self._by_lane(received)
            self._pod.allgather(lanes[self._lane], lanes)

    @_naming_the_lost
    def broadcast(self, tensors: Tensors, root: int) -> None:
        root_pod, root_lane = divmod(root, self._pod_size)
        if self._lane == root_lane:
            self._idle_lane().broadcast(tensors, root_pod)
        if self._pod:
            self._pod.broadcast(tensors, root_lane)

    @_naming_the_lost
    def alltoall(
        self, sent: torch.Tensor, sent_rows: list[int], received: torch.Tensor, received_rows: list[int]
    ) -> None:
        self._everyone().alltoall(sent, sent_rows, received, received_rows)

    @_naming_the_lost
    def _finish_allreduce(self, pod: SharedMemory, crossing: Finish, results: Sequence[Tensors]) -> None:
        complete(crossing)
        pod.allgather(results[self._lane], results)

    def _everyone(self) -> Mesh | Gloo:
        if self._connect_all:
            self._networks.append(self._connect_all())
            self._connect_all = None
        return self._networks[-1]

    def _idle_lane(self) -> Mesh | Gloo:
        self._relay.drain()
        return self._across

    def _by_lane(self, parts: Sequence[Tensors]) -> list[Tensors]:
        lanes = range(self._pod_size)
        return [[tensor for part in parts[lane :: self._pod_size] for tensor in part] for lane in lanes]

    def _release_others(self, reason: str) -> None:
        for network in self._networks:
            network.abandon()
        if self._pod:
            self._pod.abandon(reason)
