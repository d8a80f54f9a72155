"""The entry point of the `luthier` command and of `python -m luthier`."""

import signal
import sys

from luthier.hardware.heap import restart_with_tuned_heap, run_and_exit

COMMANDS_THAT_TRAIN = (["train"], ["tune"], ["resume"], ["ui"])


def _run_command() -> None:
    from luthier.cli.main import main

    # As an exception, it lets an export or a cache remove what it has half written.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    main()


def start() -> None:
    if sys.argv[1:2] in COMMANDS_THAT_TRAIN:
        restart_with_tuned_heap()
    run_and_exit(_run_command)


if __name__ == "__main__":
    start()
