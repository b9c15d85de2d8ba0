"""gRPC without sockets. The real stubs and handlers run over it, and it delays, loses and duplicates messages."""

import asyncio
import functools
import itertools
from types import SimpleNamespace

import grpc

from tests.simulation.processes import current, outside


def _status(code, details):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class Network:
    def __init__(self, world):
        self.world, self.numbers = world, itertools.count()
        self.servers, self.open_calls = {}, {}

    def listen(self, address, process, servicer):
        self.servers[address] = process, servicer
        process.on_exit.append(lambda: self._disconnect(process))

    def _disconnect(self, process):
        for call in list(self.open_calls):
            if call.server is process:
                call.break_off("Socket closed")
            elif call.client is process:
                call.reply.cancel()

    def channel(self, address, credentials=None):
        return _Channel(self, address)


class _Channel:
    def __init__(self, network, address):
        self._network, self._address = network, address

    def unary_unary(self, path, **options):
        return functools.partial(_Call, self._network, self._address, path.rpartition("/")[2])

    stream_unary = unary_stream = unary_unary

    async def close(self):
        pass

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pass


class _Call:
    """As in gRPC, a message is lost only with its connection, so the caller sees UNAVAILABLE."""

    def __init__(self, network, address, method, request, metadata=()):
        self._network, self._world, self._number = network, network.world, next(network.numbers)
        self._method, self._metadata = method, metadata
        self._request = list(request) if method == "Step" else type(request).FromString(request.SerializeToString())
        self.client, (self.server, self._servicer) = current.get(), network.servers[address]
        self.reply, self._handler = asyncio.Future(), None
        self.cancel = self.reply.cancel
        self._world.observe("sent", method, self._request)
        self._faults = {fault.action: fault.lasts_s for fault in self._world.reach(method)}
        network.open_calls[self] = None
        outside(self.reply.add_done_callback, self._ended)
        self._later("delay request", self._arrive)

    def __hash__(self):
        return self._number

    def __await__(self):
        reply = yield from self.reply
        self._world.observe("received", self._method, self._request, reply)
        return reply

    def _later(self, delay, function, *arguments):
        seconds = self._world.rng.uniform(0.001, 0.02) + self._faults.get(delay, 0)
        outside(asyncio.get_running_loop().call_later, seconds, function, *arguments)

    def _arrive(self):
        """A request may arrive after its caller has given up on it, or has died."""
        if not self.server.is_alive or "lose request" in self._faults:
            self.break_off("Connection refused")
            return
        self._handler = self.server.spawn(self._handle())
        if self.reply.done():
            self._later("", self._handler.cancel)

    async def _handle(self):
        async def abort(code, details):
            raise _status(code, details)

        context = SimpleNamespace(invocation_metadata=lambda: self._metadata, abort=abort)
        try:
            for _ in range(2 if "duplicate" in self._faults else 1):  # The caller gets the duplicate's reply.
                outcome = await getattr(self._servicer, self._method)(self._request, context)
        except grpc.aio.AioRpcError as error:
            self._world.history.note("error", method=self._method, code=error.code().name, details=error.details())
            outcome = error
        if "lose reply" in self._faults:
            self.break_off("Connection reset by peer")
        else:
            self._later("delay reply", self._answer, outcome)

    def break_off(self, details):
        self._later("", self._answer, _status(grpc.StatusCode.UNAVAILABLE, details))

    def _answer(self, outcome):
        if not self.reply.done():
            (self.reply.set_exception if isinstance(outcome, Exception) else self.reply.set_result)(outcome)

    def _ended(self, reply):
        del self._network.open_calls[self]
        if self._handler and not self._handler.done():
            self._later("", self._handler.cancel)
