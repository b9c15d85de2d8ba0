"""The supervisor, which starts every process and restarts the dead, and the faults that strike them from outside."""

import asyncio
import itertools

from oarlock.records.reward_history import roll_back_stopped
from oarlock_common.errors import InputError, UnavailableError
from oarlock_common.tasks import in_background
from oarlock_protos.v1.reward_pb2 import Scorer
from tests.simulation.job import scorer_named, settings_of
from tests.simulation.learner import Learner
from tests.simulation.orchestrator import Orchestrator
from tests.simulation.processes import Process
from tests.simulation.replica import Replica
from tests.simulation.reward import Reward

_SERVICES = {"learner": Learner, "rollout": Replica, "reward": Reward}
_COUNTS = (1, 2, 3)  # To which a role may be rescaled.


class Cluster:
    def __init__(self, world):
        self._world, self._note, schedule = world, world.history.note, world.schedule
        self._wanted = {"learner": 1, "rollout": schedule.replicas, "reward": schedule.reward_services}
        self._services = dict.fromkeys(
            itertools.product(_SERVICES, range(max(*_COUNTS, schedule.replicas)))
        )  # By role and number.
        self._orchestrator, self._user = None, asyncio.Lock()
        self.processes, self._chores = [], []
        world.strike = lambda fault: self._chores.append(in_background(self._strike(fault)))

    def _process(self, name):
        self.processes.append(process := Process(f"{name}.{len(self.processes)}"))
        return process

    async def run(self, after_exit):
        """Runs the job to its end, and calls `after_exit` whenever an orchestrator has ended before that."""
        self._world.folder.state.mkdir(parents=True)
        settings = settings_of(self._world.schedule, self._world.folder.root)
        self._start_services()
        for term in itertools.count(1):
            process = self._process("orchestrator")
            self._orchestrator = Orchestrator(self._world, settings, term, process)
            serving = process.spawn(self._orchestrator.serve())
            await asyncio.wait([serving, process.exited], return_when=asyncio.FIRST_COMPLETED)
            has_finished = process.is_alive and serving.result()
            await asyncio.sleep(0.001)  # For the replies to changes of reward that were under way.
            process.kill()
            self._note("exited", term=term, finished=has_finished)
            for chore in self._chores:
                if chore.done():
                    chore.result()
            if has_finished:
                return
            after_exit()
            await asyncio.sleep(process.down_s)

    def _start_services(self):
        for (role, number), service in self._services.items():
            if not service and number < self._wanted[role]:
                self._start(role, number)

    def _start(self, role, number):
        def restart():
            self._services[role, number] = None
            self._start_services()

        process = self._process(name := f"{role}-{number}")
        process.on_exit.append(lambda: asyncio.get_running_loop().call_later(process.down_s, restart))
        self._services[role, number] = service = _SERVICES[role](self._world, name, process)
        process.spawn(service.serve())

    def _live(self, role):
        services = [each for (kind, _), each in self._services.items() if each and role in (kind, "all")]
        return [
            each for each in ([self._orchestrator] if role == "orchestrator" else services) if each.process.is_alive
        ]

    async def _strike(self, fault):
        await asyncio.sleep(fault.after_s)
        if fault.action in ("swap", "rollback", "shadow"):
            async with self._user:
                await self._change_reward(fault.action, fault.target)
        elif fault.action == "rescale":
            self._rescale(fault.target)
        elif victims := self._live("orchestrator" if fault.action == "stop" else fault.target):
            await self._hit(self._world.rng.choice(victims), fault)

    async def _hit(self, victim, fault):
        process = victim.process
        self._note("fault", action=fault.action, target=fault.target, process=process.name)
        process.down_s = fault.lasts_s
        match fault.action:
            case "kill":
                process.kill()
            case "kill engine":
                process.spawn(_fail_engine(victim))
            case "corrupt":
                victim.corrupt()
            case "drain":
                victim.sigterm.set()
            case "stop":  # With "all", it is a pre-emption: every service gets SIGTERM too.
                victim.job.stop.set()
                for service in self._live("all") if fault.target == "all" else ():
                    service.sigterm.set()
            case "freeze":
                process.freeze()
                await asyncio.sleep(fault.lasts_s)
                if process.is_alive:
                    process.thaw()

    def _rescale(self, role):
        self._wanted[role] = count = self._world.rng.choice([each for each in _COUNTS if each != self._wanted[role]])
        self._note("fault", action="rescale", target=role, count=count)
        for (kind, number), service in self._services.items():
            if service and kind == role and number >= count:
                service.sigterm.set()
        self._start_services()

    async def _change_reward(self, action, name):
        """As a user would. If the orchestrator dies first, they never learn whether the change was made."""
        while action != "rollback" and not self._orchestrator.process.is_alive:
            await asyncio.sleep(1)
        process, job = self._orchestrator.process, self._orchestrator.job
        self._note("fault", action=action, target=name)
        try:
            if process.is_alive:
                changing = process.spawn(job.change_reward(action, scorer_named(name) if name else Scorer()))
                await asyncio.wait([changing, process.exited], return_when=asyncio.FIRST_COMPLETED)
                if not process.is_alive:
                    return
                reply = changing.result()
            else:
                reply = roll_back_stopped(self._world.folder)
        except InputError:
            self._note("change refused")
        else:
            self._note("change made", version=reply.version, from_step=reply.from_step)


async def _fail_engine(service):
    service.fail(UnavailableError("The engine was killed."))
