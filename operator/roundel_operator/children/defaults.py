"""What a pod gets unless its template says otherwise."""

from roundel.job.spec import Object
from roundel_operator.settings import JobDefaults

_ISTIO = "sidecar.istio.io/inject"  # Its proxy would stand between the ranks, and outlive them.
_STAY_PUT = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
# Kubernetes' own default is 300 s, during which every other worker would sit idle on its GPUs.
_NODE_LOST = [
    {"key": f"node.kubernetes.io/{taint}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30}
    for taint in ("not-ready", "unreachable")
]


def fill_in(pod: Object, trainer: Object, site: JobDefaults) -> None:
    metadata, spec = pod["metadata"], pod["spec"]
    if _ISTIO not in metadata["annotations"]:
        metadata["labels"].setdefault(_ISTIO, "false")
    metadata["annotations"] = _STAY_PUT | site.annotations | metadata["annotations"]
    spec.setdefault("automountServiceAccountToken", bool(spec.get("serviceAccountName") or spec.get("serviceAccount")))
    if spec.get("hostNetwork"):
        spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    spec["nodeSelector"] = site.node_selector | (spec.get("nodeSelector") or {})
    add_missing(spec, "tolerations", site.tolerations, by="key")
    if all(each.get("key") for each in spec["tolerations"]):  # One with no key tolerates everything.
        add_missing(spec, "tolerations", _NODE_LOST, by="key")
    add_missing(spec, "volumes", site.volumes, by="name")
    add_missing(trainer, "volumeMounts", site.volume_mounts, by="mountPath")
    add_missing(trainer, "env", site.env, by="name")
    if site.limits:
        resources = trainer.setdefault("resources", {})
        resources["limits"] = site.limits | resources.get("limits", {})


def add_missing(owner: Object, field: str, entries: list[Object], *, by: str) -> None:
    """They go in front, so that a template's variables can refer to the site's."""
    own = owner.get(field) or []
    taken = {entry.get(by) for entry in own}
    owner[field] = [*(entry for entry in entries if entry.get(by) not in taken), *own]
