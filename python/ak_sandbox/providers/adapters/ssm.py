"""Requests to AWS Systems Manager."""

import asyncio
import os
import threading
import time
from functools import lru_cache
from typing import Any

import boto3
from botocore.config import Config

from ak_sandbox.providers.adapters.base import Adapter, Call

# No retries: a second SendCommand would run the command twice. The core repeats what is safe.
_CONFIG = Config(
    connect_timeout=10, read_timeout=20, retries={"total_max_attempts": 1}, max_pool_connections=64
)
# An assumed role lasts an hour.
_CLIENT_SECONDS = 45 * 60


class SsmAdapter(Adapter):
    """Over `boto3`, whose calls block and so run on the adapters' own threads."""

    def __init__(self, region: str | None) -> None:
        self._session = boto3.Session(region_name=region)
        self._session_lock = threading.Lock()  # Clients are thread-safe, but a session is not.
        self._client = lru_cache(maxsize=256)(self._make_client)

    async def call(
        self, call: Call, action: str, parameters: dict[str, Any], role: dict[str, str] | None
    ) -> object:
        """Call one SSM action, as the worker or in an assumed role."""

        def request() -> object:
            client = self._client(os.getpid(), time.time() // _CLIENT_SECONDS, **(role or {}))
            return getattr(client, action)(**parameters)

        return await asyncio.to_thread(request)

    def _make_client(self, process: int, period: float, **role: str) -> Any:
        credentials = {}
        if role:
            assumed = self._service("sts").assume_role(**role)["Credentials"]
            credentials = {
                "aws_access_key_id": assumed["AccessKeyId"],
                "aws_secret_access_key": assumed["SecretAccessKey"],
                "aws_session_token": assumed["SessionToken"],
            }
        return self._service("ssm", **credentials)

    def _service(self, name: str, **credentials: str) -> Any:
        with self._session_lock:
            return self._session.client(name, config=_CONFIG, **credentials)
