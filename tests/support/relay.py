"""Stands between one service and the rest of its cluster, to hold, drop and throttle what passes."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from oarlock_common.errors import OarlockError
from oarlock_common.serving.cluster import orchestrator_address
from oarlock_common.serving.rpc import CHANNEL_OPTIONS
from oarlock_protos.v1.orchestrator_pb2 import RegisterRequest
from oarlock_protos.v1.rollout_pb2 import LoadRolloutReply
from tests.support.processes import wait_until


class HeldCall:
    def __init__(self, method, when):
        self.method, self.when, self.call = method, when, None

    def wait(self):
        wait_until(lambda: self.call)
        return self

    def deliver(self):
        """Sends it on, although its caller may be long gone. Returns the error, if it is refused."""
        address, path, messages, metadata = self.call
        with grpc.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
            try:
                channel.stream_unary(path)(iter(messages), metadata=metadata, timeout=120, wait_for_ready=True)
            except grpc.RpcError as error:
                return f"{error.code().name}: {error.details()}"
        return None


class Relay(grpc.GenericRpcHandler):
    """The service is given `address` as its cluster. The orchestrator then knows it by that address too."""

    def __init__(self, cluster):
        self._cluster, self._service, self._closed = str(cluster), None, False
        self.cut = False
        self.weight_bytes_a_second = None  # 0 drops them silently.
        self.replies_to_drop, self._to_hold = [], []
        self._server = grpc.server(ThreadPoolExecutor(64), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        self._closed = True
        self._server.stop(None)

    def hold(self, method, when=lambda first_message: True):
        """The next such call is kept from the service, and its caller hears nothing."""
        self._to_hold.append(held := HeldCall(method, when))
        return held

    def service(self, details):
        metadata = [entry for entry in details.invocation_metadata if entry.key.startswith("oarlock-")]
        return grpc.stream_unary_rpc_method_handler(
            lambda messages, context: self._pass(details.method, list(messages), metadata, context)
        )

    def _pass(self, path, messages, metadata, context):
        method, address = path.rpartition("/")[2], self._service
        waiting = (each for each in self._to_hold if each.method == method and not each.call)
        if held := next((each for each in waiting if each.when(messages[0])), None):
            held.call = address, path, messages, metadata
        self._while(context, lambda: held or self.cut)
        try:
            if method == "Register":
                request, address = RegisterRequest.FromString(messages[0]), orchestrator_address(self._cluster)
                self._service, request.service.address = request.service.address, self.address
                messages = [request.SerializeToString()]
            with grpc.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
                pending = channel.stream_unary(path).future(iter(messages), metadata=metadata)
                context.add_callback(lambda: self.cut or pending.cancel())
                reply = pending.result()
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())
        except (OarlockError, grpc.FutureCancelledError):
            context.abort(grpc.StatusCode.UNAVAILABLE, "the relay has nobody to pass it to")
        self._while(context, lambda: self.cut)
        if method in self.replies_to_drop:
            self.replies_to_drop.remove(method)
            context.abort(grpc.StatusCode.UNAVAILABLE, "the relay dropped the reply")
        return self._divert_weights(reply) if path == "/oarlock.v1.Rollout/Load" else reply

    def _while(self, context, blocked):
        while blocked():
            if not context.is_active():
                context.abort(grpc.StatusCode.CANCELLED, "")
            time.sleep(0.02)

    def _divert_weights(self, raw):
        reply, listener = LoadRolloutReply.FromString(raw), socket.create_server(("127.0.0.1", 0))
        _in_thread(self._accept, listener, int(reply.weights_endpoint.rpartition(":")[2]))
        reply.weights_endpoint = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        return reply.SerializeToString()

    def _accept(self, listener, port):
        listener.settimeout(0.2)
        with listener:
            while not self._closed:
                with contextlib.suppress(OSError):
                    learner, replica = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                    _in_thread(self._pump, learner, replica)
                    _in_thread(self._pump, replica, learner)

    def _pump(self, source, sink):
        with contextlib.suppress(OSError), source:
            while not self._closed and (data := source.recv(self.weight_bytes_a_second or 1 << 20)):
                if self.weight_bytes_a_second != 0:
                    sink.sendall(data)
                time.sleep(len(data) / self.weight_bytes_a_second if self.weight_bytes_a_second else 0)
            sink.shutdown(socket.SHUT_WR)


def _in_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
