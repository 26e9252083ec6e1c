"""What a user writes. Each rule stands here twice, side by side: in CEL for the API server, and in Python."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel

TRAINER = "trainer"
MAX_WORKERS = 4096
MAX_PROCESSES = 256
GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")

_NO_TRAINER = f"with several containers, name the one that trains '{TRAINER}'"
_NO_COMMAND = "the trainer needs a command: Roundel starts it once per rank, and cannot see the image's entrypoint"
_RESTART_POLICY = "restartPolicy must be Never or absent: one pod cannot restart without the others"
_SUB_PATH = "subPath must be a relative path of letters, digits, '.', '_', '-' and '=', with no '..' in it"
_SUB_PATH_PATTERN = "^[A-Za-z0-9_.=-]+(/[A-Za-z0-9_.=-]+)*/?$"

Object = dict[str, Any]


def cel(*rules: tuple[str, str]) -> dict[str, Any]:
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


def _unchanged(field: str) -> tuple[str, str]:
    rule = f"has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field})"
    return rule, f"{field} cannot change; only workers can. Delete the job and apply it again"


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, frozen=True, extra="forbid")

    def dump(self) -> Object:
        """As Kubernetes has it. An unknown value is absent."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Open(Model):
    """Declares only what Roundel reads. The rest goes to the pod untouched, and the API server judges it there."""

    model_config = ConfigDict(extra="allow")


class Resources(Open):
    limits: Object | None = None


class Container(Open):
    name: Annotated[str, Field(max_length=63)]
    command: list[str] | None = None
    args: list[str] | None = None
    env: list[Object] | None = None
    ports: list[Object] | None = None
    resources: Resources | None = None
    volume_mounts: list[Object] | None = None

    @property
    def command_line(self) -> list[str]:
        return [*(self.command or ()), *(self.args or ())]


class PodSpec(Open):
    model_config = ConfigDict(
        json_schema_extra=cel(
            (f"size(self.containers) == 1 || self.containers.exists(c, c.name == '{TRAINER}')", _NO_TRAINER),
            (
                f"self.containers.all(c, size(self.containers) > 1 && c.name != '{TRAINER}'"
                " || has(c.command) && size(c.command) > 0)",
                _NO_COMMAND,
            ),
            ("!has(self.restartPolicy) || self.restartPolicy == 'Never'", _RESTART_POLICY),
        )
    )

    containers: Annotated[list[Container], Field(min_length=1, max_length=64)]
    init_containers: list[Object] | None = None
    volumes: list[Object] | None = None
    security_context: Object | None = None
    restart_policy: Annotated[str, Field(max_length=16)] | None = None
    termination_grace_period_seconds: int | None = None

    @property
    def grace_seconds(self) -> int:
        return 30 if self.termination_grace_period_seconds is None else self.termination_grace_period_seconds

    @property
    def trainer(self) -> Container:
        return next((each for each in self.containers if each.name == TRAINER), self.containers[0])

    @model_validator(mode="after")
    def _check(self) -> "PodSpec":
        if len(self.containers) > 1 and self.trainer.name != TRAINER:
            raise ValueError(_NO_TRAINER)
        if not self.trainer.command:
            raise ValueError(_NO_COMMAND)
        if self.restart_policy not in (None, "Never"):
            raise ValueError(_RESTART_POLICY)
        return self


class PodMetadata(Open):
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class PodTemplate(Model):
    metadata: PodMetadata | None = None
    spec: PodSpec


class Checkpoint(Model):
    claim_name: str = Field(min_length=1, max_length=253, description="The claim to mount at /checkpoints.")
    access: Literal["RankZeroWrites", "RankZeroOnly", "AllWrite"] = Field(
        "RankZeroWrites",
        description="RankZeroWrites: worker 0 writes and all read, so several nodes need a ReadWriteMany claim. "
        "RankZeroOnly: only worker 0 mounts the claim, and the others see an empty read-only folder. "
        "AllWrite: every worker writes.",
    )
    sub_path: str | None = Field(
        None,
        max_length=253,
        description="The folder in the claim. By default it is unique to this job object. Set it to resume a run.",
        json_schema_extra=cel((f"self.matches('{_SUB_PATH_PATTERN}') && !self.contains('..')", _SUB_PATH)),
    )

    @field_validator("sub_path")
    @classmethod
    def _check_sub_path(cls, value: str | None) -> str | None:
        if value is not None and (not re.fullmatch(_SUB_PATH_PATTERN, value) or ".." in value):
            raise ValueError(_SUB_PATH)
        return value


class JobSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=cel(_unchanged("processesPerWorker"), _unchanged("checkpoint"), _unchanged("template"))
    )

    workers: int = Field(
        1, ge=1, le=MAX_WORKERS, strict=True, description="The number of pods. Changing it replaces them all."
    )
    processes_per_worker: int | None = Field(
        None,
        ge=1,
        le=MAX_PROCESSES,
        strict=True,
        description="The number of ranks in each pod. By default the trainer's GPU limit, or else 1.",
    )
    checkpoint: Checkpoint | None = Field(None, description="Where checkpoints are kept.")
    template: PodTemplate = Field(
        description="An ordinary pod template. The trainer is the container named 'trainer', or the only one."
    )

    @property
    def processes(self) -> int:
        resources = self.template.spec.trainer.resources
        limits = (resources and resources.limits) or {}
        return self.processes_per_worker or sum(int(float(limits.get(name, 0))) for name in GPU_RESOURCES) or 1
