"""What the routes and both ways in share, from the application's start to its end."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from app.api.forward import Forwarder
from app.api.json_process import JsonProcess
from app.api.limits import Budget, Limits
from app.api.metrics import Metrics
from app.engine.service import Service, open_service
from app.settings import Settings


class Context:
    def __init__(self, service: Service, forwarder: Forwarder, json_process: JsonProcess) -> None:
        self.service = service
        self.settings = service.settings
        self.engine = service.engine
        self.registry = service.engine.registry
        self.failures = service.failures
        self.forwarder = forwarder
        self.json_process = json_process
        self.limits = Limits(service.settings)
        self.budget = Budget(int(service.settings.max_in_flight))
        self.metrics = Metrics(service.engine, service.failures, forwarder)
        self._draining = False

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings) -> AsyncIterator[Context]:
        async with AsyncExitStack() as resources:
            service = await resources.enter_async_context(open_service(settings))
            forwarder, json_process = Forwarder(settings), JsonProcess()
            resources.push_async_callback(forwarder.close)
            resources.callback(json_process.close)
            yield cls(service, forwarder, json_process)

    @property
    def ready(self) -> bool:
        return self.engine.scheduler.ready and not self._draining

    def drain(self) -> None:
        """Stops being ready, and ends the event streams, for which a server would wait for ever."""
        self._draining = True
        self.failures.end_streams()
