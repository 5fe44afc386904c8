"""/v1/blobs"""

from __future__ import annotations

from fastapi import FastAPI, Request
from starlette.responses import Response

from app.api.routes.common import BINARY, Cursor, PageSize, gives, json_reply, takes
from app.engine.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    blobs = service.blobs
    any_bytes = takes({"content": {"application/octet-stream": BINARY}, "required": False})

    @app.post(
        "/v1/blobs", tags=["blobs"], responses=gives("Blob", 200, 201), openapi_extra=any_bytes
    )
    async def upload_blob(request: Request) -> Response:
        """Raw bytes or a safetensors file, streamed to disk. 200 if the server had it already."""
        blob, new = await blobs.put(request.stream())
        return json_reply(blob._asdict(), 201 if new else 200, location=f"/v1/blobs/{blob.digest}")

    @app.get("/v1/blobs", tags=["blobs"], responses=gives("BlobPage"))
    async def list_blobs(limit: PageSize = 100, cursor: Cursor = None) -> Response:
        page, following = await blobs.page(limit, cursor)
        return json_reply({"blobs": [blob._asdict() for blob in page], "next": following})

    @app.head("/v1/blobs/{digest}", tags=["blobs"], response_class=Response)
    async def find_blob(digest: str) -> Response:
        """Content-Length is the blob's size."""
        return Response(headers={"content-length": str((await blobs.stat(digest)).size)})

    @app.delete("/v1/blobs/{digest}", tags=["blobs"], status_code=204)
    async def delete_blob(digest: str) -> None:
        """One that a pipeline uses cannot be deleted."""
        await blobs.delete(digest)
