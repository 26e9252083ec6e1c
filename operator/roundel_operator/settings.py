"""What the cluster's administrator sets, through the chart's values."""

from pydantic import Field

from roundel.job.spec import Model, Object


class JobDefaults(Model):
    """Added to every job. Where a template has its own entry of the same name, that one stands."""

    env: list[Object] = Field(default_factory=list)
    limits: Object = Field(default_factory=dict)
    volumes: list[Object] = Field(default_factory=list)
    volume_mounts: list[Object] = Field(default_factory=list)
    tolerations: list[Object] = Field(default_factory=list)
    node_selector: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class Egress(Model):
    enabled: bool = False
    rules: list[Object] = Field(default_factory=list)


class Site(Model):
    name: str = "roundel-operator"  # Of the Lease; the key's Secret is named after it.
    agent_image: str
    agent_resources: Object = Field(default_factory=dict)
    watch_namespace: str = ""
    image_pull_secrets: list[dict[str, str]] = Field(default_factory=list)
    copy_image_pull_secrets: bool = False
    coschedulers: list[str] = Field(default_factory=list)
    job_defaults: JobDefaults = JobDefaults()
    egress: Egress = Egress()
