"""The Kubernetes API, spoken in dicts. The client's models would reject pod fields that are newer than they are."""

import json
from typing import Any

from roundel.job.model import GROUP, KIND, PLURAL, VERSION
from roundel.job.spec import Object

_COLLECTIONS = {
    KIND: (f"/apis/{GROUP}/{VERSION}", PLURAL),
    "Event": ("/api/v1", "events"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    "Pod": ("/api/v1", "pods"),
    "Secret": ("/api/v1", "secrets"),
    "Service": ("/api/v1", "services"),
}
_TIMEOUT_SECONDS = 30


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Api:
    def __init__(self, client: Any) -> None:
        """Takes a kubernetes.aio ApiClient, which holds the connections and renews the credentials."""
        self._client = client

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return await self._call("GET", kind, namespace, name, tolerate=(404,))

    async def select(self, kind: str, namespace: str, selector: str) -> list[Object]:
        found = await self._call("GET", kind, namespace, query={"labelSelector": selector})
        return list(found["items"]) if found else []

    async def create(self, body: Object) -> Object | None:
        """None if it exists already. A mistyped field is an error, and is not dropped."""
        kind, namespace = body["kind"], body["metadata"]["namespace"]
        return await self._call(
            "POST", kind, namespace, body=body, query={"fieldValidation": "Strict"}, tolerate=(409,)
        )

    async def replace_status(self, body: Object) -> Object:
        """Fails with 409 if the object has changed since it was read."""
        namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
        return await self._call("PUT", body["kind"], namespace, f"{name}/status", body=body) or {}

    async def patch(self, kind: str, namespace: str, name: str, changes: Object) -> None:
        await self._call("PATCH", kind, namespace, name, body=changes, tolerate=(404,))

    async def delete(self, kind: str, namespace: str, name: str, *, uid: str | None = None) -> None:
        options = {"preconditions": {"uid": uid}} if uid else None
        await self._call("DELETE", kind, namespace, name, body=options, tolerate=(404, 409))

    async def _call(
        self,
        method: str,
        kind: str,
        namespace: str,
        name: str = "",
        *,
        body: Object | None = None,
        query: dict[str, str] | None = None,
        tolerate: tuple[int, ...] = (),
    ) -> Object | None:
        root, plural = _COLLECTIONS[kind]
        _, url, headers, _, _ = await self._client.param_serialize(
            method,
            f"{root}/namespaces/{namespace}/{plural}/{name}".rstrip("/"),
            query_params=query,
            header_params={"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"},
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(method, url, headers, body, _request_timeout=_TIMEOUT_SECONDS)
        data = await response.read()
        if response.status in tolerate:
            return None
        if response.status >= 300:
            is_status = data.startswith(b"{")  # A proxy in between may answer in plain text.
            raise ApiError(response.status, json.loads(data).get("message", "") if is_status else repr(data[:300]))
        result: Object = json.loads(data)
        return result
