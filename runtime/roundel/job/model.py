"""The whole object."""

import re
from typing import Literal

from pydantic import ConfigDict, Field, field_validator

from roundel.job.spec import JobSpec, Model, Open, cel, unchanged
from roundel.job.status import JobStatus

GROUP, VERSION, KIND, PLURAL = "roundel.dev", "v1alpha1", "DistributedJob", "distributedjobs"
API_VERSION = f"{GROUP}/{VERSION}"

_NAME = "the name must start with a letter, and hold at most 63 lower-case letters, digits and '-'"
_NAME_PATTERN = "^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$"
_SET_FOR_GOOD = [field.alias or name for name, field in JobSpec.model_fields.items() if not name.startswith("ttl")]


class Metadata(Open):
    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None

    @field_validator("name")
    @classmethod
    def _check_name(cls, value: str) -> str:
        if not re.fullmatch(_NAME_PATTERN, value):
            raise ValueError(_NAME)
        return value


class DistributedJob(Model):
    """Runs a command as the ranks of one distributed training job, across several pods."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            (f"self.metadata.name.matches('{_NAME_PATTERN}')", _NAME),
            (
                "!has(oldSelf.status) || !has(oldSelf.status.completionTime) || "
                + " && ".join(unchanged(field, ".spec") for field in _SET_FOR_GOOD),
                "the job has finished, so only ttlSecondsAfterFinished can change. Delete it and apply it again",
            ),
        )
    )

    api_version: Literal["roundel.dev/v1alpha1"]
    kind: Literal["DistributedJob"]
    metadata: Metadata
    spec: JobSpec
    status: JobStatus = Field(default_factory=lambda: JobStatus())
