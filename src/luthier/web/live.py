"""One run as the page shows it. Only the new end of its log is read at each look."""

import threading
from collections import deque
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from luthier.display import amount, counted, duration, gigabytes
from luthier.runs.events import EvalEvent, Event, EventReader, PlanEvent, StepEvent
from luthier.runs.history import FIGURES, Curve, History, Pace, curves, thinned
from luthier.runs.run import Run

LOG_LINES, PRINTED_BYTES = 200, 3000


def _loss(event: StepEvent | EvalEvent, digits: int) -> str:
    return "not finite" if event.get("loss") is None else f"{event['loss']:.{digits}f}"


def _log_line(event: Event) -> str | None:
    match event["event"]:
        case "step" | "eval" if isinstance(reward := event.get("reward"), float):
            return f"step {event['step']:,}: {'held-out ' if event['event'] == 'eval' else ''}reward {reward:.3g}"
        case "step":
            return f"step {event['step']:,}/{event['steps']:,}: loss {_loss(event, 4)}, learning rate {event['lr']:.3g}"
        case "eval":
            return f"step {event['step']:,}: held-out loss {_loss(event, 4)}"
        case "checkpoint":
            return f"Saved {event['path']}"
        case "resume":
            return f"Going on after step {event['step']:,}"
        case "phase" | "notice" | "failed":
            return str(event.get("name") or event.get("text") or event.get("error"))
        case "queued" | "done" | "stopped":
            return str(event["event"]).capitalize()
    return None


class LiveRun:
    def __init__(self, path: Path) -> None:
        self.run, self.history, self.pace = Run(path), History(), Pace()
        self.plan = cast(PlanEvent, {})
        self.curves: dict[str, list[Curve]] = {}
        """By figure."""
        self.step, self.lost_steps, self._saved = 0, 0, (1, 0)
        self._reader, self._lock = EventReader(self.run.events_path), threading.Lock()
        self._recent: deque[Event] = deque(maxlen=LOG_LINES)

    def _go_back_to(self, stage: int, step: int) -> None:
        if self.step > step:
            self.lost_steps = self.step - step
        self.history.forget_after(stage, step)
        self.step, self.pace = step, Pace(self.plan)

    def _take(self, event: Event) -> None:
        self.history.add([event])
        match event["event"]:
            case "plan" if event.get("revised") or event["stage"] != self.plan.get("stage"):
                self.plan, self.pace, self.step = event, Pace(event), 0
                self._saved = max(self._saved, (event["stage"], 0))
            case "step":
                self.pace.add(event)
                self.step = event["step"]
            case "checkpoint":
                self._saved = event["stage"], event["step"]
            case "queued" | "start":  # Loading comes before the resumed run says where it goes on.
                self.history.phase = ""
                self._go_back_to(*self._saved)
            case "resume":
                self._go_back_to(event["stage"], event["step"])
            case "done":
                self.step = max(self.step, self.history.stage_lengths.get(self.plan.get("stage", 1), 0))

    def catch_up(self) -> "LiveRun":
        with self._lock:
            offset, events = self._reader.offset, self._reader.read()
            try:
                for event in events:
                    self._take(event)
            except (KeyError, TypeError):
                self._reader.offset = offset  # Or the next look would show the run without these events.
                raise
            self._recent.extend(events)
            for name in FIGURES if events else ():
                self.curves[name] = [each._replace(points=thinned(each.points)) for each in curves(self.history, name)]
        return self

    def log(self) -> list[tuple[float, str]]:
        """The recent events as lines with their times, newest first."""
        with self._lock:
            return [(event["time"], line) for event in reversed(self._recent) if (line := _log_line(event))]

    def printed(self) -> str:
        """The end of what the process printed, which is all that a crash leaves."""
        logs = [self.run.path / name for name in ("log.txt", "ranks.log")]
        return "".join(log.read_bytes()[-PRINTED_BYTES:].decode(errors="replace") for log in logs if log.is_file())

    def _phase(self, status: str) -> str:
        if status == "running":
            return "Stopping at the next step" if self.run.stop_requested else self.history.phase or "Starting"
        return {"queued": "Waiting for its turn", "crashed": "Its process ended without a word"}.get(status, "")

    def state(self) -> dict[str, Any]:
        with self._lock:
            status, pace, plan, facts = self.run.status, self.pace, self.plan, []
            finishes = None
            if pace.recent:
                last = pace.recent[-1]
                if status == "running" and self.history.phase == "Training":
                    finishes = last["time"] + pace.seconds_left
                    in_stage = " in this stage" if plan["stage"] < plan["stages"] else ""
                    facts.append((f"Time left{in_stage}", duration(pace.seconds_left)))
                if isinstance(reward := last.get("reward"), float):
                    facts += [("Reward", f"{reward:.3g}"), ("Speed", f"{last['seconds']:.3g} s a step")]
                else:
                    facts += [("Loss", _loss(last, 3)), ("Speed", f"{pace.tokens_per_second:,.0f} tokens/s")]
                facts.append(("Memory", gigabytes(last["memory_bytes"])))
            if plan:
                facts.append(("Trainable", f"{amount(plan['trainable_parameters'])} of {amount(plan['parameters'])}"))
            lost = f"The {counted(self.lost_steps, 'step')} after the last checkpoint will be taken again."
            notices = self.history.notices(status)[-5:]
            return {
                "status": status,
                "phase": self._phase(status),
                "plan": plan,
                "step": self.step,
                "facts": facts,
                "finishes": finishes,
                "notices": [*notices, *([lost] if self.lost_steps and status != "done" else [])],
                "samples": list(self.history.samples),
                "result": self.run.result if status in ("done", "failed") else {},
            }


@lru_cache(maxsize=12)
def _followed(path: Path, identity: str | None) -> LiveRun:
    return LiveRun(path)


def follow(run: Run) -> LiveRun:
    return _followed(run.path, run.record.get("id")).catch_up()
