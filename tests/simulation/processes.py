"""Simulated processes: groups of tasks on one event loop, which can be frozen, or killed with no clean-up."""

import asyncio
import contextvars

# Tasks, timers and threads inherit it. It is None in the network, the supervisor and the user.
current = contextvars.ContextVar("process", default=None)
_run_callback = asyncio.Handle._run


class Killed(BaseException):
    """Ends the code that was running when its own process was killed."""


class Process:
    def __init__(self, name):
        self.name, self.is_alive, self.is_running = name, True, True
        self.on_exit = []  # What the kernel does then: it closes the process's files and connections.
        self.exited = asyncio.Future()
        self.down_s = 0.5  # How long the supervisor waits to start it again.
        self._held = []

    def spawn(self, work):
        context = contextvars.Context()
        context.run(current.set, self)
        return asyncio.get_running_loop().create_task(work, context=context)

    def freeze(self):
        self.is_running = False

    def thaw(self):
        """Runs the callbacks that came due meanwhile. A dead process is thawed only once the simulation is over."""
        self.is_running = True
        held, self._held = self._held, []
        for handle in held:
            outside(asyncio.get_running_loop().call_soon, run_unless_frozen, handle)

    def kill(self):
        if self.is_alive:
            self.is_alive = self.is_running = False
            self.exited.set_result(None)
            for close in self.on_exit:
                outside(close)
        if current.get() is self:
            raise Killed


def outside(function, *arguments):
    """Calls a function as no process, so that the timers and tasks that it starts outlast the caller."""
    return contextvars.Context().run(function, *arguments)


def run_unless_frozen(handle):
    """Replaces `asyncio.Handle._run`, through which the event loop runs every callback."""
    if handle.cancelled():
        return
    process = handle._context.get(current)
    if process is None or process.is_running:
        _run_callback(handle)
    else:
        process._held.append(handle)


async def end_all(processes):
    """Unwinds every other task, those of dead processes included."""
    for process in processes:
        process.is_alive = False
        process.thaw()
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.sleep(0)
