"""What state is known by: its tensors' names, types and shapes, and where each lies in its bytes.

The store keeps a schema as JSON text. Version 0.1.0 kept a digest of the document's spelling.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from gpu.pipeline.document import digest_of
from gpu.pipeline.plan import Region
from gpu.pipeline.sizes import round_up
from gpu.pipeline.types import DTYPES

DIGEST_PREFIX = "sha256:"
_OLD_ALIGNMENT = 64


class Relabelling(NamedTuple):
    """Tells what the sessions that 0.1.0 saved under a digest hold."""

    digest: str
    schema: str


def schema_of(regions: Mapping[str, Region]) -> str:
    return json.dumps({name: [r.dtype.name, *r[1:]] for name, r in sorted(regions.items())})


@lru_cache(256)
def regions_of(schema: str) -> Mapping[str, Region]:
    tensors = json.loads(schema).items()
    return {name: Region(DTYPES[dtype], (*shape,), *at) for name, (dtype, shape, *at) in tensors}


def dropped(old: str, new: str) -> list[str]:
    """The tensors of `old` that `new` has no place for. A digest tells of none that it has."""
    if old == new:
        return []
    if old.startswith(DIGEST_PREFIX):
        return ["all"]
    places = {name: region[:2] for name, region in regions_of(new).items()}
    return [name for name, region in regions_of(old).items() if places.get(name) != region[:2]]


def relabelling(document: Mapping[str, Any], regions: Mapping[str, Region]) -> Relabelling:
    """For a document whose state has these tensors. They were packed in its order."""
    packed, end = {}, 0
    for name in document.get("state") or ():
        packed[name] = regions[name]._replace(offset=end)
        end += round_up(regions[name].size, _OLD_ALIGNMENT)
    offsets = {name: region.offset for name, region in packed.items()}
    digest = digest_of({"state": document.get("state"), "offsets": offsets})
    return Relabelling(digest, schema_of(packed))
