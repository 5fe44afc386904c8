"""/v1/blobs"""

from __future__ import annotations

from fastapi import APIRouter, Request
from starlette.responses import Response

from app.api.routes.common import BINARY, Cursor, PageSize, Shared, location, takes
from app.api.schemas import Blob, BlobPage

router = APIRouter(prefix="/v1/blobs", tags=["blobs"])


@router.post(
    "",
    responses={201: {"model": Blob}},
    openapi_extra=takes({"content": {"application/octet-stream": BINARY}, "required": False}),
)
async def upload_blob(shared: Shared, request: Request, response: Response) -> Blob:
    """Raw bytes or a safetensors file, streamed to disk. 200 if the server had it already."""
    blob, new = await shared.service.blobs.put(request.stream())
    response.status_code = 201 if new else 200
    response.headers["location"] = location(request, f"/v1/blobs/{blob.digest}")
    return Blob.model_validate(blob)


@router.get("")
async def list_blobs(shared: Shared, limit: PageSize = 100, cursor: Cursor = None) -> BlobPage:
    page, following = await shared.service.blobs.page(limit, cursor)
    return BlobPage(blobs=[Blob.model_validate(blob) for blob in page], next=following)


@router.head("/{digest}", response_class=Response)
async def find_blob(shared: Shared, digest: str) -> Response:
    """Content-Length is the blob's size."""
    blob = await shared.service.blobs.stat(digest)
    return Response(headers={"content-length": str(blob.size)})


@router.delete("/{digest}", status_code=204, response_class=Response)
async def delete_blob(shared: Shared, digest: str) -> None:
    """One that a pipeline uses cannot be deleted."""
    await shared.service.blobs.delete(digest)
