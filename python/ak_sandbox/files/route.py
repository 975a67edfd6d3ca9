"""Serves shared files at the host's REST API. Only an application that has that API imports this."""

import re

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

from ak_sandbox.files import sharing

# A browser that opened one of these would run the agent's script as the application.
_ACTIVE_TYPES = re.compile("html|xml$|script|css|multipart|message")
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox; default-src 'none'",
    "Cache-Control": "private, no-store",
    "Referrer-Policy": "no-referrer",
}

router = APIRouter()


@router.get(sharing.ROUTE + "/{token}/{name}")
def download_shared_file(token: str, name: str) -> FileResponse:
    """Download a file that an agent has shared."""
    file = sharing.find(token)
    if file is None or file.name != name:
        raise HTTPException(404, "no file has this link; it may have expired, so ask for the file again")
    media_type = "application/octet-stream" if _ACTIVE_TYPES.search(file.type) else file.type
    return FileResponse(file.path, headers=_HEADERS, media_type=media_type, filename=file.name)
