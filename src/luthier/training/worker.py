"""One rank of `--devices N`. The process that started it holds the run's lock and shows its events."""

import os
import sys
import threading
from contextlib import suppress

from luthier.errors import Interrupted
from luthier.hardware.heap import run_and_exit
from luthier.quiet import quiet_libraries
from luthier.runs.run import Run


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main(path: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with quiet_libraries():
        from luthier.hardware.devices import find_device
        from luthier.hardware.world import joined_world
        from luthier.training.identity import fit_plans_to_run
        from luthier.training.launch import time_steps
        from luthier.training.plan import plan_training
        from luthier.training.stages import carry_out

        recipe = Run(path).recipe
        with joined_world(find_device(recipe.runtime.device)) as world, suppress(Interrupted):
            plans, run = plan_training(recipe, lambda _: None), Run(path, writes=world.leads)
            if run.record.get("dry"):
                run.log({"event": "done", "estimate": time_steps(plans, run, world)})
            else:
                fit_plans_to_run(run, plans)  # The data may have been edited since the run was planned.
                carry_out(plans, run, world)


if __name__ == "__main__":
    run_and_exit(lambda: main(sys.argv[1]))
