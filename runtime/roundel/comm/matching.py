"""Pairs up what the ranks have announced. Every rank feeds a Matcher the same rounds, so all decide alike."""

import functools
import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from roundel.comm.errors import name_ranks


@dataclass(frozen=True)
class Announcement:
    """One rank's wish to run a collective.

    Ranks pair up by `name`; under one name (unnamed calls share the empty one) they pair in order. The `terms` must
    then be equal, starting with "kind". A `note` may differ, and reaches every rank.
    """

    name: str
    terms: Mapping[str, object]
    note: str = ""

    @functools.cached_property
    def encoded(self) -> bytes:
        return json.dumps([self.name, self.terms, self.note], separators=(",", ":")).encode()

    @property
    def title(self) -> str:
        kind = str(self.terms["kind"])
        return f"{kind} {json.dumps(self.name, ensure_ascii=False)}" if self.name else kind


@dataclass(frozen=True)
class Match:
    name: str
    notes: list[str]
    mismatch: str | None


def encode_round(announcements: Sequence[Announcement]) -> bytes:
    return b"[" + b",".join([announcement.encoded for announcement in announcements]) + b"]"


def decode_round(message: bytes) -> list[Announcement]:
    return [Announcement(*fields) for fields in json.loads(message)]


class Matcher:
    def __init__(self, size: int) -> None:
        self._size = size
        self.unmatched: dict[str, dict[int, deque[Announcement]]] = {}

    def add(self, announced: Sequence[Sequence[Announcement]]) -> list[Match]:
        """Takes one round's announcements, by rank. Gives the collectives that it completes, in launch order."""
        matches = []
        for rank, announcements in enumerate(announced):
            for announcement in announcements:
                queues = self.unmatched.setdefault(announcement.name, {})
                queues.setdefault(rank, deque()).append(announcement)
                if len(queues) == self._size:
                    matches.append(self._take(announcement.name))
        return matches

    def missing(self, name: str) -> set[int]:
        return set(range(self._size)).difference(self.unmatched.get(name, ()))

    def give_up(self) -> str:
        """Forgets everything unmatched, and says who was waiting for what."""
        waits = [
            f"{name_ranks(queues)} called {queues[min(queues)][0].title} and {name_ranks(self.missing(name))} did not"
            for name, queues in self.unmatched.items()
        ]
        self.unmatched.clear()
        return "the ranks wait for different collectives: " + "; ".join(waits[:8])

    def _take(self, name: str) -> Match:
        queues = self.unmatched.pop(name)
        heads = [queues[rank].popleft() for rank in range(self._size)]
        if left := {rank: queue for rank, queue in queues.items() if queue}:
            self.unmatched[name] = left
        return Match(name, [head.note for head in heads], _find_mismatch(heads))


def _find_mismatch(announcements: Sequence[Announcement]) -> str | None:
    first = announcements[0]
    if all(other.terms == first.terms for other in announcements):
        return None
    for term in dict.fromkeys(term for announcement in announcements for term in announcement.terms):
        senders: dict[str, list[int]] = {}
        for rank, announcement in enumerate(announcements):
            senders.setdefault(str(announcement.terms.get(term, "none")), []).append(rank)
        if len(senders) > 1:
            break
    (odd_value, odd_ranks), *others = sorted(senders.items(), key=lambda item: len(item[1]))
    rest = ", ".join(f"{name_ranks(ranks)} sent {value}" for value, ranks in others[:4])
    return f"{first.title}: {name_ranks(odd_ranks)} sent {term} {odd_value}, {rest}"
