"""The routes."""

import asyncio
import logging
import queue
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from luthier.errors import first_line
from luthier.generation.encoder_engine import EncoderEngine
from luthier.generation.engine import Engine
from luthier.generation.jobs import Job
from luthier.generation.target import Responder, share_bases
from luthier.network import comes_from_another_site, names_another_host
from luthier.server.orders import Body, Order, ReplyWriter, chat_order, completion_order
from luthier.server.requests import ApiError, ChatRequest, CompletionRequest, json_response, parse
from luthier.server.responses import ResponseWriter, parse_as_chat

AnyEngine = Engine | EncoderEngine
MOST_JOBS = 256
"""Answers that are being written or wait for it, over all models."""


def _fail(jobs: Sequence[Job], problem: str) -> None:
    for job in jobs:
        if not job.finish:
            job.fail(problem)
            if job.on_update:
                job.on_update(job)


class Worker:
    def __init__(self, engines: Sequence[AnyEngine]) -> None:
        self.engines = engines
        self._inbox: queue.SimpleQueue[tuple[AnyEngine, Sequence[Job]] | None] = queue.SimpleQueue()
        self._admitted: list[Job] = []
        self._reserved = 0

    @property
    def unfinished(self) -> int:
        self._admitted = [job for job in self._admitted if not job.finish]
        return len(self._admitted) + self._reserved

    def require_room(self, jobs: int) -> None:
        if self.unfinished + jobs > MOST_JOBS:
            message = f"The server has {self.unfinished} answers to write, and takes {MOST_JOBS}. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")

    @contextmanager
    def reserving(self, jobs: int) -> Iterator[None]:
        """Count a request's answers while it is being prepared, which can take longer than writing them."""
        self.require_room(jobs)
        self._reserved += jobs
        try:
            yield
        finally:
            self._reserved -= jobs

    def submit(self, engine: AnyEngine, jobs: Sequence[Job]) -> None:
        self._admitted += jobs
        self._inbox.put((engine, jobs))

    def stop(self) -> None:
        """Make `run` return."""
        self._inbox.put(None)

    def fail_all(self, problem: str) -> None:
        _fail(self._admitted, problem)

    def _step(self, engine: AnyEngine) -> None:
        try:
            engine.step()
        except Exception as error:  # Such as running out of memory. The server must outlast it.
            logging.getLogger("luthier.server").exception("A step failed, and with it the answers that it held.")
            _fail(engine.abandon(), first_line(error))

    def run(self) -> None:
        while True:
            while not self._inbox.empty() or not any(engine.is_busy for engine in self.engines):
                if (delivery := self._inbox.get()) is None:
                    return
                for job in delivery[1]:
                    delivery[0].add(job)
            for engine in self.engines:
                if engine.is_busy:
                    self._step(engine)


MOST_BODY_BYTES, MOST_BYTES_WITH_PICTURES = 2_000_000, 20_000_000
CLIENT_LEFT = 499
SECONDS_TO_FINISH = 5


def require_access(request: Request, key: str | None) -> None:
    if key is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode("latin-1"), key.encode()):
            message = "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY."
            raise ApiError(401, message, code="invalid_api_key")
    elif names_another_host(request.headers) or comes_from_another_site(request.headers):
        message = "Without a key, the server answers only at localhost, and not to web pages. Set LUTHIER_API_KEY."
        raise ApiError(403, message)


async def read_body(request: Request, most: int) -> bytes:
    too_large = ApiError(413, f"A request may have {most:,} bytes.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            raise too_large
    return bytes(body)


class Exchange:
    """A request's jobs while its client waits. They are cancelled when it hangs up."""

    def __init__(self, connection: Request, reply: ReplyWriter) -> None:
        self.reply, self.jobs, self.has_left = reply, reply.order.jobs, False
        self._changed, self._loop = asyncio.Event(), asyncio.get_running_loop()
        self._watch = asyncio.create_task(self._wait_for_hang_up(connection))
        for job in self.jobs:
            job.on_update = self._wake

    def _wake(self, job: Job) -> None:
        if job.finish or self.reply.request.stream:
            with suppress(RuntimeError):  # The server is closing.
                self._loop.call_soon_threadsafe(self._changed.set)

    async def _wait_for_hang_up(self, connection: Request) -> None:
        try:
            while (await connection.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.has_left = True
            for job in self.jobs:
                job.cancel()
            self._changed.set()

    async def _next_change(self) -> bool:
        """Wait for it, and say whether the client is still there."""
        await self._changed.wait()
        self._changed.clear()
        return not self.has_left

    async def whole(self) -> Response:
        try:
            while await self._next_change():
                if all(job.finish for job in self.jobs):
                    return json_response(self.reply.whole())
            return Response(status_code=CLIENT_LEFT)
        finally:
            self._watch.cancel()

    async def events(self) -> AsyncIterator[str]:
        def as_events(chunks: Iterable[Body]) -> str:
            return "".join(map(self.reply.as_event, chunks))

        try:
            yield as_events(self.reply.first_chunks())
            while self.reply.unfinished and await self._next_change():
                yield as_events(self.reply.new_chunks())
            yield self.reply.last_event
        except ApiError as error:
            yield as_events([error.body])
        finally:
            self._watch.cancel()


class Routes:
    def __init__(self, responders: Mapping[str, Responder], worker: Worker) -> None:
        self.responders, self.worker, self.started = responders, worker, int(time.time())
        sees_pictures = any(each.vocabulary.sees_pictures for each in responders.values())
        self._most_bytes = MOST_BYTES_WITH_PICTURES if sees_pictures else MOST_BODY_BYTES
        self._compiling = asyncio.Lock()
        """Grammars are compiled one at a time, so that they leave the model a core."""

    def _served(self, name: str | None) -> str:
        if name is None and len(self.responders) == 1:
            return next(iter(self.responders))
        if name not in self.responders:
            asked = "No model is named" if name is None else f"There is no model {name!r:.100}"
            message = f"{asked}. This server has: {', '.join(self.responders)}."
            raise ApiError(400 if name is None else 404, message, "model", "model_not_found")
        return str(name)

    async def _answer(
        self,
        connection: Request,
        request: ChatRequest | CompletionRequest,
        make_order: Callable[..., Order],
        writer: type[ReplyWriter] = ReplyWriter,
    ) -> Response:
        name = self._served(request.model)
        responder = self.responders[name]
        with self.worker.reserving(request.n):
            async with self._compiling if request.has_grammar else nullcontext():
                if await connection.is_disconnected():
                    return Response(status_code=CLIENT_LEFT)
                order = await run_in_threadpool(make_order, request, responder)
        self.worker.require_room(len(order.jobs))
        exchange = Exchange(connection, writer(request, order, responder, name))
        self.worker.submit(responder.engine, order.jobs)
        if request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(exchange.events(), media_type="text/event-stream", headers=headers)
        return await exchange.whole()

    async def chat(self, connection: Request) -> Response:
        return await self._answer(
            connection, parse(ChatRequest, await read_body(connection, self._most_bytes)), chat_order
        )

    async def complete(self, connection: Request) -> Response:
        return await self._answer(
            connection, parse(CompletionRequest, await read_body(connection, self._most_bytes)), completion_order
        )

    async def respond(self, connection: Request) -> Response:
        return await self._answer(
            connection, parse_as_chat(await read_body(connection, self._most_bytes)), chat_order, ResponseWriter
        )

    async def model(self, name: str) -> Body:
        return {"id": self._served(name), "object": "model", "created": self.started, "owned_by": "luthier"}

    async def models(self) -> Body:
        return {"object": "list", "data": [await self.model(name) for name in self.responders]}

    async def health(self) -> Body:
        return {"status": "ok", "unfinished": self.worker.unfinished}


async def _refusal(connection: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/responses, POST /v1/completions, GET /v1/models and GET /health"
        return ApiError(error.status_code, f"{error.detail}. This server has {routes}.").response()
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    return ApiError(500, "The server has failed to answer. Its output says why.").response()


def build_app(responders: Mapping[str, Responder], worker: Worker, key: str | None) -> FastAPI:
    async def check_access(connection: Request) -> None:
        require_access(connection, key)

    routes, guarded = Routes(responders, worker), APIRouter(prefix="/v1", dependencies=[Depends(check_access)])
    guarded.post("/chat/completions")(routes.chat)
    guarded.post("/responses")(routes.respond)
    guarded.post("/completions")(routes.complete)
    guarded.get("/models")(routes.models)
    guarded.get("/models/{name}")(routes.model)
    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _refusal)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.get("/health")(routes.health)
    app.include_router(guarded)
    return app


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
    config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=SECONDS_TO_FINISH)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        worker.fail_all("the server was stopped")
        server.should_exit = True
        thread.join()
