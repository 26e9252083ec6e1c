"""The Kubernetes API, spoken in dicts. The client's models would reject pod fields that are newer than they are."""

import json
from collections.abc import AsyncIterator
from typing import Any

from roundel.job.spec import Object

_TIMEOUT_SECONDS = 30
PAGE = 250
_METADATA_ONLY = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1"


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def _path(version: str, kind: str, namespace: str, name: str = "") -> str:
    plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
    parts = ["apis" if "/" in version else "api", version, namespace and "namespaces", namespace, plural.lower(), name]
    return "/" + "/".join(filter(None, parts))


def _path_of(body: Object, *, named: bool = True) -> str:
    metadata = body["metadata"]
    return _path(body["apiVersion"], body["kind"], metadata["namespace"], metadata["name"] if named else "")


class Api:
    def __init__(self, client: Any) -> None:
        """Takes a kubernetes.aio ApiClient, which holds the connections and renews the credentials."""
        self._client = client

    async def get(self, version: str, kind: str, namespace: str, name: str) -> Object | None:
        return await self._call("GET", _path(version, kind, namespace, name), tolerate=(404,)) or None

    async def select(
        self, version: str, kind: str, namespace: str, *, metadata_only: bool = False, **selectors: str
    ) -> AsyncIterator[Object]:
        """A page at a time, so that thousands of pods are never in memory at once."""
        query = {**selectors, "limit": str(PAGE)}
        headers = {"Accept": _METADATA_ONLY.format("List")} if metadata_only else {}
        while True:
            page = await self._call("GET", _path(version, kind, namespace), query=query, headers=headers)
            for item in page["items"] or ():
                yield item
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token
            query.pop("resourceVersion", None)

    async def create(self, body: Object, *, strict: bool = True) -> bool:
        """False if it exists already. When `strict`, a mistyped field is an error, and is not dropped."""
        query = {"fieldValidation": "Strict" if strict else "Ignore"}
        headers = {"Accept": _METADATA_ONLY.format("")}
        return bool(
            await self._call("POST", _path_of(body, named=False), body, query=query, headers=headers, tolerate=(409,))
        )

    async def apply(self, body: Object) -> Object:
        """Creates it, or brings it up to date."""
        query, headers = {"fieldManager": "roundel", "force": "true"}, {"Content-Type": "application/apply-patch+yaml"}
        return await self._call("PATCH", _path_of(body), body, query=query, headers=headers)

    async def replace(self, body: Object) -> Object:
        """Fails with 409 if the object has changed since it was read."""
        return await self._call("PUT", _path_of(body), body)

    async def replace_status(self, body: Object) -> Object:
        return await self._call("PUT", f"{_path_of(body)}/status", body)

    async def patch(self, version: str, kind: str, namespace: str, name: str, changes: Object) -> None:
        headers = {"Content-Type": "application/merge-patch+json"}
        await self._call("PATCH", _path(version, kind, namespace, name), changes, headers=headers, tolerate=(404,))

    async def delete(self, version: str, kind: str, namespace: str, name: str, *, uid: str | None = None) -> bool:
        """Says whether it was there."""
        options = {"preconditions": {"uid": uid}} if uid else None
        return bool(await self._call("DELETE", _path(version, kind, namespace, name), options, tolerate=(404, 409)))

    async def _call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        *,
        query: dict[str, str] | None = None,
        headers: dict[str, str] | None = None,
        tolerate: tuple[int, ...] = (),
    ) -> Object:
        """Gives an empty object for a tolerated status."""
        _, url, all_headers, _, _ = await self._client.param_serialize(
            method, path, query_params=query, header_params=dict(headers or {}), auth_settings=["BearerToken"]
        )
        response = await self._client.call_api(method, url, all_headers, body, _request_timeout=_TIMEOUT_SECONDS)
        data = await response.read()
        if response.status in tolerate:
            return {}
        if response.status >= 300:
            # A kind that is not installed, and a proxy in between, answer in plain text.
            message = json.loads(data).get("message", "") if data.startswith(b"{") else f"{path}: {data[:300]!r}"
            raise ApiError(response.status, message)
        result: Object = json.loads(data)
        return result
