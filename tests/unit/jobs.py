from roundel.job.model import DistributedJob


def job(status=None, trainer=None, pod=None, labels=None, **spec):
    containers = [{"name": "main", "command": ["train"], **(trainer or {})}]
    return DistributedJob.model_validate(
        {
            "apiVersion": "roundel.dev/v1alpha1",
            "kind": "DistributedJob",
            "metadata": {"name": "job", "uid": "uid", "labels": labels},
            "spec": {"workers": 2, **spec, "template": {"spec": {"containers": containers, **(pod or {})}}},
            "status": status.dump() if status else {},
        }
    )
