"""Generates the CustomResourceDefinition from the job model. `make crd` writes it."""

import sys

import yaml

from roundel.job.model import GROUP, KIND, PLURAL, VERSION, DistributedJob
from roundel.job.spec import Object

_KEEP = {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Delete=false"}
_COLUMNS = [
    ("Phase", "string", ".status.phase"),
    ("Workers", "integer", ".spec.workers"),
    ("Step", "integer", ".status.step"),
    ("Samples/s", "number", ".status.samplesPerSecond"),
    ("Restarts", "integer", ".status.restarts"),
    ("Reason", "string", '.status.conditions[?(@.type=="Running")].reason'),
    ("Age", "date", ".metadata.creationTimestamp"),
]


def _structural(schema: Object, definitions: Object) -> Object:
    """Kubernetes takes a subset of JSON Schema: no references, no null, and its own mark for open objects."""
    node = {key: value for key, value in schema.items() if key != "title" and value is not None}
    if "anyOf" in node:
        (only,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        return _structural(only | node, definitions)
    if "$ref" in node:
        return _structural(definitions[node.pop("$ref").rpartition("/")[2]] | node, definitions)
    if "properties" in node:
        node["properties"] = {name: _structural(each, definitions) for name, each in node["properties"].items()}
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    others = node.pop("additionalProperties", False)
    if others is True:
        node["x-kubernetes-preserve-unknown-fields"] = True
    elif others:
        node["additionalProperties"] = _structural(others, definitions)
    return node


def definition() -> Object:
    generated = DistributedJob.model_json_schema()
    definitions = generated.pop("$defs")
    # The API server owns these three.
    generated["properties"] |= {"apiVersion": {"type": "string"}, "kind": {"type": "string"}}
    generated["properties"]["metadata"] = {"type": "object"}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [{"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS],
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.workers",
                "statusReplicasPath": ".status.workers",
                "labelSelectorPath": ".status.selector",
            },
        },
        "schema": {"openAPIV3Schema": _structural(generated | {"required": ["spec"]}, definitions)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting the CRD would delete every job, so neither Helm nor Argo CD may.
        "metadata": {"name": f"{PLURAL}.{GROUP}", "annotations": _KEEP},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["dj"]},
            "versions": [version],
        },
    }


def render() -> str:
    return "# Generated from runtime/roundel/job/ by `make crd`.\n" + yaml.safe_dump(
        definition(), sort_keys=False, width=116
    )


if __name__ == "__main__":
    sys.stdout.write(render())
