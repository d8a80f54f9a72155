"""An OpenAI-compatible server whose replies, and failures, a test decides."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def stand_in_teacher(reply, refusals=()):
    """`reply` takes the messages, and returns a text, a whole choice or a status. `refusals` are messages by field."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.headers.append({name.title(): value for name, value in self.headers.items()})
            server.bodies.append(body)
            refusal = next((refusals[field] for field in refusals if field in body), None)
            text = 400 if refusal else reply(body["messages"])
            status = text if isinstance(text, int) else 200
            choice = {"message": {"content": text}, "finish_reason": "length" if str(text)[-1:] == "…" else "stop"}
            choice = text if isinstance(text, dict) else choice
            server.answered += [body["messages"]] * (status == 200)
            failure = {"error": {"message": refusal or f"no good: {self.headers['Authorization']}"}}
            self.send_response(status)
            self.send_header("Retry-After", "0.01")
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]} if status == 200 else failure).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.answered, server.headers, server.bodies = [], [], []
        server.name = f"wise@http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
