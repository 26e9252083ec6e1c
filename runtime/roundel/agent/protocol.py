"""Everything that passes between agents, or between an agent and the operator. All of it is JSON."""

import dataclasses
import json
import re
import types
import typing
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

CONTROL_PORT = 29400
METRICS_PORT = 29401
SYNC_PATH = "/sync"  # A worker's Report, answered with a Directive.
PROGRESS_PATH = "/progress"  # Answered with the job's Progress.

# The agent's own variables, which the ranks do not inherit.
CONFIG_VARIABLE = "ROUNDEL_AGENT_CONFIG"
TOKEN_VARIABLE = "ROUNDEL_AGENT_TOKEN"
ADDRESS_VARIABLE = "ROUNDEL_AGENT_ADDRESS"
CPUS_VARIABLE = "ROUNDEL_AGENT_MILLICPUS"

AGENT_DIR = "/.roundel"  # Without the dot, a script run from / could import it as an empty package.
AGENT_COMMAND = (f"{AGENT_DIR}/sh", f"{AGENT_DIR}/start.sh")

# The reasons for a failure that are no fault of the job's.
STOPPED, WORKER_LOST = "Stopped", "WorkerLost"
DISRUPTIONS = (STOPPED, WORKER_LOST)

_TRAILER = "roundel-outcome: "
_MESSAGE_BYTES = 3000  # The kubelet keeps the last 4096 bytes of a termination message, and fewer in a crowded pod.
_ESCAPES_AND_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")

T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    job: str
    run_id: str
    gang: int
    worker: int
    workers: int
    processes: int
    coordinator: str  # An address that leads to worker 0.
    outcome_path: str
    grace_seconds: float = 30
    checkpoint_dir: str | None = None
    writes_checkpoints: bool = False
    control_port: int = CONTROL_PORT
    metrics_port: int = METRICS_PORT


@dataclass(frozen=True)
class Member:
    address: str
    ports: list[int]  # Free ones: one per rank for TensorFlow, then torch's store's. Last, Horovod's rendezvous.


@dataclass(frozen=True)
class Progress:
    step: int | None = None
    steps_per_second: float | None = None
    samples_per_second: float | None = None
    saved_step: int | None = None
    resumed_step: int | None = None


@dataclass(frozen=True)
class Failure:
    reason: str
    message: str
    worker: int
    rank: int | None = None
    exit_code: int | None = None
    secondary: bool = False  # The rank knew that it failed because another had.

    @property
    def headline(self) -> str:
        if self.rank is None or self.reason not in ("Error", "Killed"):
            return self.message
        last_line = self.message.rpartition("\n")[2][:300]
        code = f", with exit code {self.exit_code}" if self.exit_code else ""
        return f"rank {self.rank} failed first{code}: {last_line}".removesuffix(": ")


@dataclass(frozen=True)
class Outcome:
    """How the job ended. Every agent leaves the same one as its termination message."""

    failure: Failure | None
    progress: Progress = Progress()

    @property
    def exit_code(self) -> int:
        return (self.failure.exit_code or 1) if self.failure else 0


@dataclass(frozen=True)
class Report:
    gang: int
    worker: int
    incarnation: str  # Tells a replaced pod from its successor.
    member: Member
    state: Literal["waiting", "running", "ended"]
    progress: Progress = Progress()
    failure: Failure | None = None
    failure_age: float = 0  # Seconds; nodes' clocks need not agree.


@dataclass(frozen=True)
class Directive:
    action: Literal["wait", "run", "stop", "exit"]
    members: list[Member] | None = None  # With "run", for a worker that has not started yet.
    outcome: Outcome | None = None  # With "exit".


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def encode(message: Any) -> str:
    return json.dumps(dataclasses.asdict(message), separators=(",", ":"))


def decode(kind: type[T], text: str | bytes) -> T:
    """Raises ValueError unless the text is such a message. Unknown fields are a newer release's, and are dropped."""
    try:
        return typing.cast(T, _build(kind, json.loads(text)))
    except (TypeError, RecursionError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from error


def _build(kind: Any, value: Any) -> Any:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # Always `X | None`.
        return None if value is None else _build(options[0], value)
    if origin is list and isinstance(value, list):
        return [_build(options[0], item) for item in value]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = [field for field in dataclasses.fields(kind) if field.name in value]
        return kind(**{field.name: _build(field.type, value[field.name]) for field in fields})
    if kind is float:
        if type(value) in (int, float) and abs(value) < 1e300:  # NaN and infinity would not go into a status.
            return value
    elif value in options if origin is Literal else type(value) is kind:
        return value
    raise TypeError(f"{value!r:.40} is no {kind}")


def as_text(output: str) -> str:
    """The end of a job's output, safe to show in a terminal and short enough for a termination message."""
    data = _ESCAPES_AND_CONTROLS.sub("", output).strip().encode(errors="replace")
    if len(data) > _MESSAGE_BYTES:
        data = data[-_MESSAGE_BYTES:]
        data = data.partition(b"\n")[2] or data
    return data.decode(errors="ignore")


def write_outcome(outcome: Outcome) -> str:
    """The error output, for people; then one line for the operator, where truncation will not reach it."""
    if outcome.failure is None:
        return f"{_TRAILER}{encode(outcome)}\n"
    bare = dataclasses.replace(outcome, failure=dataclasses.replace(outcome.failure, message=""))
    return f"{as_text(outcome.failure.message)}\n{_TRAILER}{encode(bare)}\n"


def read_outcome(text: str) -> Outcome | None:
    """None if the agent left no outcome: it was killed, or never started."""
    message, _, trailer = text.rpartition(_TRAILER)
    try:
        outcome = decode(Outcome, trailer)
    except ValueError:
        return None
    if outcome.failure is None:
        return outcome
    return dataclasses.replace(outcome, failure=dataclasses.replace(outcome.failure, message=as_text(message)))
