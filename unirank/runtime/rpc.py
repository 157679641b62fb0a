"""Blocking requests from workers to the driver, through a broker actor.

Ray Tune's reports are one-way, and it stops a trial by killing it: a nested trainer would run for another round and
leak its placement group. Here each report gets a response, so a worker that is told to stop shuts down cleanly.
"""

import asyncio
import contextlib
import itertools
import pickle
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray

from unirank.runtime.nodes import build_node_selector


class _RequestBroker:
    """An async actor that queues requests for the driver, and returns its responses to the callers."""

    def __init__(self) -> None:
        self._requests: asyncio.Queue[tuple[int, bytes] | None] = asyncio.Queue()
        self._pending_responses: dict[int, asyncio.Future[bool]] = {}
        self._request_ids = itertools.count()

    async def send_request(self, payload: bytes) -> bool:
        request_id = next(self._request_ids)
        response = self._pending_responses[request_id] = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((request_id, payload))
        return await response

    async def receive_request(self) -> tuple[int, bytes] | None:
        return await self._requests.get()

    async def send_response(self, request_id: int, response: bool) -> None:
        self._pending_responses.pop(request_id).set_result(response)

    async def close(self) -> None:
        self._requests.put_nowait(None)


class WaitingForResources:
    """The event that a job sends periodically while the cluster cannot schedule its workers."""


@dataclass(frozen=True)
class DriverChannel:
    """A picklable client of `serve_channel`."""

    broker: Any

    def send_request(self, *arguments: object) -> bool:
        """Call the driver's handler with `arguments`, and return its result. Raise `RayError` if the channel closed."""
        # Sent as bytes, so that the broker need not import torch to forward them.
        return ray.get(self.broker.send_request.remote(pickle.dumps(arguments)))


@contextlib.contextmanager
def serve_channel(handler: Callable[..., bool]) -> Iterator[DriverChannel]:
    """Yield a channel whose requests are passed to `handler` on one background thread. `handler` must not raise."""
    driver_node = build_node_selector(ray.get_runtime_context().get_node_id())  # Any other node may be lost.
    broker: Any = ray.remote(_RequestBroker).options(num_cpus=0, label_selector=driver_node).remote()

    def serve_requests() -> None:
        with contextlib.suppress(ray.exceptions.RayError):  # The broker has died; clients get the same error.
            while request := ray.get(broker.receive_request.remote()):
                request_id, payload = request
                broker.send_response.remote(request_id, handler(*pickle.loads(payload)))

    thread = threading.Thread(target=serve_requests, name="unirank-rpc", daemon=True)
    thread.start()
    try:
        yield DriverChannel(broker)
    finally:
        broker.close.remote()
        thread.join(timeout=10)
        ray.kill(broker)
