"""Sides for the benchmarks' tests. Each runs in a new process, which is quick only without torch."""

import time
from pathlib import Path


def signs(book):
    with Path(book).open("a") as file:
        file.write("x")
    return {"times": [time.time()]}


def waits_for(book, signatures):
    while not Path(book).exists() or len(Path(book).read_text()) < signatures:
        time.sleep(0.01)
    return {"times": [time.time()], "seen": len(Path(book).read_text())}


def fails():
    raise ValueError("no such peer")
