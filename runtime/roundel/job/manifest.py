"""Reads a job from a manifest file."""

import pydantic
import yaml

from roundel.job.model import KIND, DistributedJob


class ManifestError(ValueError):
    """The message says where the fault is."""


def parse(data: bytes) -> DistributedJob:
    """Takes YAML or JSON. Documents of other kinds, such as the job's claim, are passed over."""
    try:
        documents = list(yaml.safe_load_all(data))
    except yaml.YAMLError as error:
        raise ManifestError(str(error)) from error
    jobs = [document for document in documents if isinstance(document, dict) and document.get("kind") == KIND]
    if len(jobs) != 1:
        raise ManifestError(f"expected one document with `kind: {KIND}`, but found {len(jobs)}")
    try:
        return DistributedJob.model_validate(jobs[0], by_name=False)
    except pydantic.ValidationError as error:
        raise ManifestError(explain(error)) from error


def explain(error: pydantic.ValidationError) -> str:
    lines = []
    for fault in error.errors():
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
        problem = "unknown field" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")
        lines.append(f"{path}: {problem}")
    return "\n".join(lines)
