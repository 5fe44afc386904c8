"""Which replica owns a pipeline's state.

An owner bumps a counter in its row five times a lease, and trusts its claim for one lease from
the moment it *sent* the last bump that arrived. Another replica takes over only after it has seen
that counter stand still for longer than a lease. No two clocks are compared, and only answered
looks count, so an outage of the database deposes nobody.
"""

from __future__ import annotations

import asyncio
import math
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import Connection, insert, select, update

from app.settings import Settings
from app.store.background import Chore
from app.store.core import Store
from app.store.database import advance
from app.store.sessions import Claim, now
from app.store.tables import owners, pipelines
from gpu.errors import Code, Failure

_BEATS_PER_LEASE = 5
_LOOKS_PER_LEASE = 20
_LOOKS_UNTIL_DEAD = 24


@dataclass
class _Rival:
    """Another replica's claim, as last seen."""

    epoch: int
    beat: int
    url: str
    silent_looks: int = 0
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def expired(self) -> bool:
        return self.silent_looks >= _LOOKS_UNTIL_DEAD


class Elsewhere(Exception):
    """Another replica owns the state. Nothing has run; forward the request to `url`."""

    def __init__(self, pipeline: str, url: str, gone: asyncio.Event) -> None:
        super().__init__(pipeline, url)
        self.pipeline = pipeline
        self.url = url
        self.gone = gone
        """Set when that owner has released the state, or has been silent past its lease."""


class Ownership:
    """On SQLite the data directory's lock is the lease: claims last, and nothing runs idle."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._database = store.database
        self._settings = settings
        self._lease = settings.lease if store.database.shared else math.inf
        self._replica = secrets.token_hex(8)
        self._claims: dict[str, Claim] = {}
        self._rivals: dict[str, _Rival] = {}
        self._attempts: dict[str, asyncio.Task[None]] = {}
        self._heart = Chore(
            self._renew,
            settings.lease / _BEATS_PER_LEASE,
            lambda: any(store.database.shared or not it.held() for it in self._claims.values()),
        )
        self._lookout = Chore(
            self._look,
            self._lease / _LOOKS_PER_LEASE,
            lambda: any(not rival.gone.is_set() for rival in self._rivals.values()),
        )
        store.watch(self._on_change)

    async def claim(self, pipeline: str) -> Claim:
        """A claim that is held now. Raises `Elsewhere`, `NotFound` or `Io`.

        If it is the object that the caller had before, nobody owned the state in between.
        If it is another, what the caller has in memory is worthless.
        """
        while True:
            if (claim := self._claims.get(pipeline)) and claim.held():
                return claim
            rival = self._rivals.get(pipeline)
            if rival is None or rival.gone.is_set():
                await self._attempt_once(pipeline)
            elif rival.url != self._url():
                raise Elsewhere(pipeline, rival.url, rival.gone)
            else:  # a process that had our address before us
                beat = rival.beat
                with suppress(TimeoutError):
                    await asyncio.wait_for(rival.gone.wait(), 2 * self._lease)
                # Time alone proves nothing: on a slow database, the looks take longer.
                if not rival.gone.is_set() and (rival.beat != beat or self._lookout.failing):
                    raise self._shadowed(pipeline)

    def doubt(self, pipeline: str) -> None:
        """Asks the database whether a claim is still ours, and forgets it if not."""
        if claim := self._claims.get(pipeline):
            claim.expires = 0
            self._heart.wake()

    async def close(self) -> None:
        """Releases the claims that are left. Save their sessions first."""
        await self._lookout.close()
        await self._heart.close()
        with suppress(Failure):  # then the leases run out
            for claim in [claim for claim in self._claims.values() if not claim.void]:
                await claim.release()

    async def _attempt_once(self, pipeline: str) -> None:
        """Requests that arrive together share one attempt, and its failure."""
        if (attempt := self._attempts.get(pipeline)) is None:
            attempt = self._attempts[pipeline] = asyncio.create_task(self._attempt(pipeline))
        await asyncio.shield(attempt)

    async def _attempt(self, pipeline: str) -> None:
        try:
            if (claim := self._claims.get(pipeline)) and not claim.void:
                return await self._renew()
            sent = now()
            take = partial(self._take, pipeline=pipeline, dead=self._rivals.get(pipeline))
            outcome = await self._database.write(take)
            self._rivals.pop(pipeline, None)
            if isinstance(outcome, _Rival):
                self._rivals[pipeline] = outcome
                self._lookout.wake()
            else:
                outcome.expires = sent + self._lease
                self._claims[pipeline] = outcome
                self._heart.wake()
        finally:
            del self._attempts[pipeline]

    def _take(self, connection: Connection, pipeline: str, dead: _Rival | None) -> Claim | _Rival:
        epoch = advance(connection, "catalogue")
        if not connection.scalar(select(pipelines.c.created).where(pipelines.c.name == pipeline)):
            raise Failure(Code.NotFound, f"there is no pipeline '{pipeline}'")
        mine = {"epoch": epoch, "beat": 0, "replica": self._replica, "url": self._url()}
        its_row = owners.c.pipeline == pipeline
        row = connection.execute(select(owners).where(its_row).with_for_update()).first()
        if row is None:
            connection.execute(insert(owners).values(pipeline=pipeline, first_version=0, **mine))
        elif (
            not self._database.shared
            or row.replica in (None, self._replica)
            or (dead and (dead.epoch, dead.beat) == (row.epoch, row.beat) and dead.expired)
        ):
            connection.execute(update(owners).where(its_row).values(mine))
        else:
            return _Rival(row.epoch, row.beat, row.url)
        return Claim(self._database, pipeline, epoch, self._settings)

    async def _renew(self) -> None:
        self._claims = {name: claim for name, claim in self._claims.items() if not claim.void}
        claims = {claim.epoch: claim for claim in self._claims.values()}
        beat = update(owners).where(owners.c.epoch.in_(claims)).values(beat=owners.c.beat + 1)
        sent = now()
        renewed = await self._database.write(
            lambda db: set(db.scalars(beat.returning(owners.c.epoch))), urgent=True
        )
        for epoch, claim in claims.items():
            if epoch in renewed:
                claim.expires = max(claim.expires, sent + self._lease)
            else:
                claim.void = True

    async def _look(self) -> None:
        rivals = {rival.epoch: rival for rival in self._rivals.values() if not rival.gone.is_set()}
        query = select(owners.c.epoch, owners.c.beat).where(
            owners.c.epoch.in_(rivals), owners.c.replica.is_not(None)
        )
        beats = await self._database.read(lambda db: {r.epoch: r.beat for r in db.execute(query)})
        for epoch, rival in rivals.items():
            beat = beats.get(epoch)
            rival.silent_looks = rival.silent_looks + 1 if beat == rival.beat else 0
            if beat is None or rival.expired:
                rival.gone.set()
            else:
                rival.beat = beat

    def _on_change(self, pipeline: str, deleted: bool) -> None:
        if deleted:
            self.doubt(pipeline)

    def _url(self) -> str:
        settings = self._settings
        if settings.advertise:
            return settings.advertise.rstrip("/")
        host = socket.gethostname() if settings.host in ("0.0.0.0", "::") else settings.host
        return f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"

    def _shadowed(self, pipeline: str) -> Failure:
        if self._lookout.failing:
            return Failure(Code.Io, "the database cannot say who owns the state", pipeline=pipeline)
        return Failure(
            Code.Conflict,
            f"the replica that owns this state also calls itself {self._url()}",
            hint="Give each replica its own address with --advertise.",
            pipeline=pipeline,
        )
