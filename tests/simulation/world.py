"""What the parts of one simulation share, and the points at which its faults are set off."""

import asyncio
import itertools
import random
from collections import Counter

from oarlock.records.run_folder import RunFolder
from tests.simulation.history import History
from tests.simulation.network import Network
from tests.simulation.processes import current, outside
from tests.simulation.schedule import DISK_POINTS, FAULT_POINTS, NETWORK_FAULTS


class World:
    def __init__(self, schedule, folder, echo=None):
        self.schedule, self.folder = schedule, RunFolder(folder)
        self.rng = random.Random(f"world {schedule.seed}")
        self.history, self.network = History(echo), Network(self)
        self.strike = None  # The cluster's function that carries out a fault.
        self.shared_memory = {}  # The weights that each learner or replica holds, by its process.
        self.transfers = {}  # The weight channel: a future for each transfer's id.
        self.tokens = itertools.count(1)
        self._passes = Counter()

    def reach(self, point, **details):
        """Sets off the faults that are due at this pass of a point. Returns those that are the network's."""
        process = current.get()
        if not process.is_alive:
            return []
        self._passes[point] += 1
        if point in FAULT_POINTS or point in DISK_POINTS:
            self.history.note(point, **details)
        due = [fault for fault in self.schedule.faults if (fault.point, fault.nth) == (point, self._passes[point])]
        for fault in due:
            if fault.action in NETWORK_FAULTS:
                self.history.note("fault", action=fault.action, target=point)
            elif fault.action != "crash":
                outside(self.strike, fault)
        if crash := next((fault for fault in due if fault.action == "crash"), None):
            self.history.note("fault", action="crash", target=point)
            process.down_s = crash.lasts_s
            process.kill()
        return [fault for fault in due if fault.action in NETWORK_FAULTS]

    def deliver(self, transfer_id):
        if not (transfer := self.transfers.setdefault(transfer_id, asyncio.Future())).done():
            transfer.set_result(None)

    def observe(self, direction, method, request, reply=None):
        """Notes the orchestrator's side of the calls that the checks need."""
        match method, direction:
            case "Generate", _:
                details = {"seeds": tuple(request.seeds), "min_version": request.min_version}
            case "Score", _ if not reply or all(verdict.HasField("score") for verdict in reply.verdicts):
                group = request.samples[0].arguments_json, *(sample.completion for sample in request.samples)
                details = {"version": request.version, "step": request.step + 1, "group": group}
            case "ReceiveWeights", "sent":
                details = {"step": request.weights.version.step}
            case "Save" | "Export", "sent":
                details = {"step": request.step}
            case "Load", "sent" if hasattr(request, "checkpoint_step"):
                details = {"step": request.checkpoint_step}
            case _:
                return
        self.history.note(f"{direction} {method}", **details)
