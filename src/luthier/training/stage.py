"""One stage of a run, as one rank sees it."""

from dataclasses import dataclass

from luthier.hardware.world import World
from luthier.objectives.objective import StageContext
from luthier.runs.events import PlanEvent, Position
from luthier.runs.run import Run
from luthier.runs.stopping import Signals, Stopped
from luthier.training.plan import Plan
from luthier.weights.loading import Start


@dataclass
class Stage:
    plan: Plan
    number: int
    steps_before: int
    world: World
    run: Run
    signals: Signals
    is_dry_run: bool = False
    can_stop: bool = True

    def position(self, step: int) -> Position:
        return {"stage": self.number, "step": step, "overall_step": self.steps_before + step}

    def announce(self, stages: int, *, is_revised: bool = False) -> None:
        event: PlanEvent = {"event": "plan", "stage": self.number, "stages": stages, **self.plan.describe()}
        self.run.log({**event, "revised": True} if is_revised else event)

    def stop_signs(self) -> list[float]:
        """The signal that this rank has received, or 0, and whether `luthier stop` has been called."""
        return [self.signals.received, self.run.stop_requested]

    def check_stop(self) -> None:
        signal, is_asked_to_stop = self.world.largest(self.stop_signs())
        if self.can_stop and (signal or is_asked_to_stop):
            raise Stopped(int(signal) or None)

    def context(self, start: Start, *, is_resumed: bool = False) -> StageContext:
        plan, beginning = self.plan, (self.plan.blueprint, start, is_resumed, self.is_dry_run)
        return StageContext(plan.recipe, plan.runtime, plan.corpus, self.world, self.run, self.check_stop, *beginning)
