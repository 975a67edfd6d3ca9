"""An inventory as a CycloneDX 1.6 document: each sandbox is a component that depends on its releases."""

import uuid
from datetime import UTC, datetime
from typing import Any

from ak_sandbox import _native

_ALGORITHMS = {"md5": "MD5", "sha1": "SHA-1", "sha256": "SHA-256", "sha384": "SHA-384", "sha512": "SHA-512"}


def document(deployment: str, sandboxes: list["_native.ListedSandbox"]) -> dict[str, object]:
    """The bill of materials of `sandboxes`. A release that many have is in it once."""
    releases: dict[str, dict[str, Any]] = {}
    needs: dict[str, list[str]] = {}
    places: dict[str, dict[str, object]] = {}
    for sandbox in sandboxes:
        reference = f"sandbox:{sandbox['provider']}:{sandbox['id']}"
        places[reference] = _place(reference, sandbox)
        needs[reference] = sorted({_add_release(releases, line) for line in sandbox["packages"]})
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid4().urn,
        "version": 1,
        "metadata": {
            "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
            "tools": {
                "components": [{"type": "application", "name": "ak-sandbox", "version": _native.VERSION}]
            },
            "component": {"type": "platform", "bom-ref": "deployment", "name": deployment},
        },
        "components": [*places.values(), *(releases[reference] for reference in sorted(releases))],
        "dependencies": [
            {"ref": reference, "dependsOn": needed}
            for reference, needed in {"deployment": list(places), **needs}.items()
        ],
    }


def _place(reference: str, sandbox: "_native.ListedSandbox") -> dict[str, object]:
    facts = {key: sandbox.get(key) for key in ("provider", "profile", "state", "image")} | dict(
        sandbox["owner"] or {}
    )
    properties = [{"name": f"ak-sandbox:{key}", "value": value} for key, value in facts.items() if value]
    return {"type": "container", "bom-ref": reference, "name": sandbox["id"], "properties": properties}


def _add_release(releases: dict[str, dict[str, Any]], line: "_native.ListedPackage") -> str:
    """Return its reference. Sandboxes may have had different files of it, so it can have several hashes."""
    reference = line["purl"] or f"{line['ecosystem']}:{line['name']}@{line['version']}"
    if reference not in releases:
        component = {
            "type": "library",
            "bom-ref": reference,
            "name": line["name"],
            "version": line["version"],
        }
        releases[reference] = {**component, "hashes": []} | ({"purl": reference} if line["purl"] else {})
    algorithm, _, content = line["hash"].partition(":")
    if algorithm in _ALGORITHMS:
        hashes, digest = releases[reference]["hashes"], {"alg": _ALGORITHMS[algorithm], "content": content}
        hashes += [] if digest in hashes else [digest]
    return reference
