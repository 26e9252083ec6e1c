"""Horovod's elastic API, on the Checkpointer. After a failure or a resize the script starts again, and resumes."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from roundel import telemetry
from roundel.checkpoint import rank_zero, restoring, transfer
from roundel.checkpoint.checkpointer import Checkpointer, default_directory
from roundel.checkpoint.feedback import before_save
from roundel.checkpoint.per_rank import Stateful
from roundel.checkpoint.snapshot import Snapshot
from roundel.comm.ops.notes import share

_OPTIONS = ("directory", "every", "keep")

_states_made = itertools.count(1)


class ObjectState:
    """Each keyword becomes an attribute that is saved: tensors, plain data, or what a Checkpointer takes."""

    _checkpointer_class = Checkpointer

    def __init__(self, **attributes: Any) -> None:
        if taken := [name for name in attributes if hasattr(self, name)]:
            raise ValueError(f"a state has its own {taken[0]}: choose another name")
        vars(self).update(attributes)
        # The Checkpointer has keywords of its own.
        self._attributes = {f"{name}_" if name in _OPTIONS else name: Attribute(self, name) for name in attributes}
        self._reset_callbacks: list[Callable[[], object]] = []
        self._has_begun = False
        self._first: dict[str, Any] | None = None  # What `restore` goes back to, until there is a commit.
        self._resumed_step = self._commits = self._counted_before = 0
        self._remember_first()
        number = next(_states_made)
        directory = default_directory() / f"state-{number}" if number > 1 else None
        self._checkpointer = self._checkpointer_class(directory, every=None, keep=3, **self._attributes)

    def commit(self) -> None:
        """Collective. Saves the state. If the job is being stopped or resized, SIGTERM follows."""
        self._checkpointer.commit(self._step())
        self._first, self._commits = None, self._commits + 1

    save = commit

    def check_host_updates(self) -> None:
        """Collective. If the job is being stopped or resized, saves the state, and SIGTERM follows."""
        self._checkpointer.step(self._step())

    def restore(self) -> None:
        """Collective. Goes back to the last commit."""
        if self._first is not None:
            self._load(copy.deepcopy(self._first))
            return
        self._checkpointer.restore()
        if not self._checkpointer.has_restored:
            raise RuntimeError("a state with tables can go back only to a commit, and there has been none")

    def sync(self) -> None:
        """Collective. Gives every rank the state of rank 0. Tables are left alone."""
        states = restoring.states(self._attributes)
        snapshot = Snapshot.of(states)
        manifest = rank_zero.on_rank_zero(snapshot.manifest, kind="sync of a state", names=str(list(states)))
        self._load(transfer.spread(manifest, snapshot, states))

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run when the state has been resumed, perhaps on another number of ranks."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def reset(self) -> None:
        """For a subclass."""

    def _begin(self) -> None:
        is_first, self._has_begun = not self._has_begun, True
        if is_first:
            self._resumed_step, self._counted_before = self._checkpointer.restore(), telemetry.steps_counted()
        if is_first and self._checkpointer.has_restored:
            self._first = None
            self.on_reset()
            return
        self.sync()
        if self._first is not None:
            self._remember_first()

    def _remember_first(self) -> None:
        first = restoring.states(self._attributes)
        has_tables = Snapshot.of(first).shards  # It refuses what could not be saved.
        self._first = None if has_tables else copy.deepcopy(first)

    def _load(self, states: dict[str, Any]) -> None:
        for name, attribute in self._attributes.items():
            attribute.load_state_dict(states[name])

    def _step(self) -> int:
        """Only training may raise it, since a later checkpoint renews the budget of restarts."""
        done = telemetry.steps_counted() - self._counted_before or self._commits
        return int(share(self._resumed_step + done, kind="commit")[0])

    def _plain(self, value: Any) -> Any:
        return value

    def _like(self, saved: Any, current: Any) -> Any:
        """Others may hold on to a tensor, such as an optimizer, and a checkpoint forgets containers' classes."""
        if isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor):
            if (saved.shape, saved.dtype) == (current.shape, current.dtype) and current.requires_grad:
                current.detach().copy_(saved)
                return current
            return saved.to(current.device)
        if isinstance(saved, dict) and isinstance(current, dict):
            like = copy.copy(current)
            like.clear()
            for key, value in saved.items():
                like[key] = self._like(value, current.get(key))
            return like
        if isinstance(saved, list | tuple) and isinstance(current, list | tuple) and len(saved) == len(current):
            return getattr(current, "_make", type(saved))(map(self._like, saved, current))
        return saved


def run[T](func: Callable[..., T]) -> Callable[..., T]:
    """The function's first argument is a state: at its last commit if there has been one, and otherwise rank 0's."""

    @functools.wraps(func)
    def resumed(state: ObjectState, *args: Any, **kwargs: Any) -> T:
        state._begin()
        result = func(state, *args, **kwargs)
        state._checkpointer.write_last_commit()
        return result

    return resumed


class Attribute:
    """The script may assign it a new value at any time."""

    def __init__(self, state: ObjectState, name: str) -> None:
        self._state, self._name = state, name

    @property
    def value(self) -> Any:
        return getattr(self._state, self._name)

    def before_save(self) -> None:
        before_save(self._stateful())

    def state_dict(self) -> Any:
        stateful = self._stateful()
        return self._state._plain(self.value) if stateful is None else stateful.state_dict()

    def load_state_dict(self, saved: Any) -> None:
        if (stateful := self._stateful()) is None:
            setattr(self._state, self._name, self._state._like(saved, self.value))
        else:
            stateful.load_state_dict(saved)

    def _stateful(self) -> Stateful | None:
        try:
            return self._state._checkpointer_class.adapt(self._name, self.value)
        except TypeError:
            return None
