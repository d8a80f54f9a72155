"""Running the server."""

import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import uvicorn

from luthier.generation.responder import Responder, share_bases
from luthier.server.app import build_app
from luthier.server.worker import Worker

SECONDS_TO_FINISH = 5


def load_models(responders: Mapping[str, Responder]) -> Worker:
    share_bases(list(responders.values()))
    return Worker([responder.engine for responder in responders.values()])


@contextmanager
def answering_requests(
    responders: Mapping[str, Responder], worker: Worker, listener: socket.socket, key: str | None
) -> Iterator[None]:
    """Take requests in a thread, while the block runs the worker.

    The models stay on the thread that loaded them: a second one would start its own OpenMP threads, and all of them
    would then sleep between products.
    """
    app = build_app(responders, worker, key)
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=SECONDS_TO_FINISH)
    )
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        worker.fail_all("the server was stopped")
        server.should_exit = True
        thread.join()
