"""What the operator reports, and its only memory of a job."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field

from roundel.job.spec import Model

Phase = Literal["Pending", "Running", "Restarting", "Suspended", "Succeeded", "Failed"]


class Reported(Model):
    model_config = ConfigDict(extra="ignore")  # A newer operator may have written more.


class Condition(Reported):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    last_transition_time: datetime


class CheckpointStatus(Reported):
    folder: str = Field(description="The folder in the claim. Give it as another job's subPath to resume there.")
    last_step: int | None = Field(None, description="The step of the newest checkpoint that this job has written.")
    resumed_from_step: int | None = None


class LastFailure(Reported):
    reason: str
    worker: int | None = None
    rank: int | None = None
    node: str | None = None
    exit_code: int | None = None
    message: str | None = Field(None, description="The end of the error output.")


class JobStatus(Reported):
    phase: Phase | None = None
    conditions: list[Condition] | None = Field(
        None, json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    observed_generation: int | None = None
    gang: int | None = Field(None, description="Numbers the current set of pods, from 0.")
    workers: int | None = Field(None, description="The size of the current set of pods.")
    selector: str | None = Field(None, description="Selects the job's pods.")
    agent_image: str | None = Field(None, description="Fixed for the job's life, so that its agents always agree.")
    restarts: int | None = None
    start_time: datetime | None = None
    completion_time: datetime | None = None
    step: int | None = None
    steps_per_second: float | None = Field(None, description="Recent while the job runs; then the whole run's mean.")
    samples_per_second: float | None = Field(None, description="Over all ranks, and timed like stepsPerSecond.")
    checkpoint: CheckpointStatus | None = None
    last_failure: LastFailure | None = None

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions or () if each.type == kind), None)
