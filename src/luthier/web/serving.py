"""`luthier serve` as a process of the page's, which ends with it."""

import atexit
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from luthier.errors import RunError

API_KEY, SECONDS_TO_END = "LUTHIER_API_KEY", 10


class ModelServer:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._printed = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lasts as long as the page)
        self.is_up, self.name, self.port = False, "", 0
        atexit.register(self.stop)

    def _output(self) -> str:
        self._printed.seek(0)
        return self._printed.read().decode(errors="replace").strip()

    def start(self, target: Path, port: int) -> None:
        """Return once it answers."""
        self.stop()
        self._printed.truncate(0)
        self.name, self.port = target.name, port
        command = [sys.executable, "-u", "-P", "-m", "luthier", "serve", str(target), f"--port={port}"]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=self._printed, stderr=self._printed)
        self._process = process
        while f":{port}/v1" not in self._output():
            if process.poll() is not None:
                cause = self._output().rpartition("\n")[2].replace("--port or --host", "port")
                raise RunError(cause or "The server was killed, perhaps for its memory.")
            time.sleep(0.2)
        self.is_up = True

    def failure(self) -> str | None:
        """Once, if it has ended by itself."""
        if not (self.is_up and self._process and self._process.poll() is not None):
            return None
        self.is_up = False
        return f"Its status was {self._process.returncode}."

    def stop(self) -> None:
        process, self._process, self.is_up = self._process, None, False
        if process:
            process.terminate()
            try:
                process.wait(SECONDS_TO_END)
            except subprocess.TimeoutExpired:
                process.kill()

    def snippets(self) -> dict[str, str]:
        address, has_key = f"http://127.0.0.1:{self.port}/v1", bool(os.environ.get(API_KEY, "").strip())
        messages = [{"role": "user", "content": "Hello"}]
        body = shlex.quote(json.dumps({"model": self.name, "messages": messages}))
        header = f' -H "Authorization: Bearer ${API_KEY}"' if has_key else ""
        key = f"os.environ[{API_KEY!r}]" if has_key else "'none'"
        python = [
            *(["import os"] if has_key else []),
            "from openai import OpenAI",
            f"client = OpenAI(base_url={address!r}, api_key={key})",
            f"reply = client.chat.completions.create(model={self.name!r}, messages={messages!r})",
            "print(reply.choices[0].message.content)",
        ]
        return {
            "From a terminal": f"curl {address}/chat/completions{header} -d {body}",
            "From Python": "\n".join(python),
        }
