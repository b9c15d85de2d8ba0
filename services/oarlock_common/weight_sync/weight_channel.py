"""Encryption and authentication of weight sync over ZeroMQ. With credentials, both ends need the services' keys."""

import zmq
from zmq.auth.asyncio import AsyncioAuthenticator

from oarlock_common.serving.trust import Credentials

_DOMAIN = "oarlock"


class _OnlyKey:
    def __init__(self, public: bytes) -> None:
        self._public = public

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public


def secure_receiver(socket: zmq.Socket, credentials: Credentials) -> AsyncioAuthenticator:
    """Makes `socket` a CURVE server that admits only the services' key. The caller must keep the result alive.

    CURVE alone would admit anyone who knows the public key.
    """
    public, secret = credentials.weight_keys()
    authenticator = AsyncioAuthenticator(socket.context)
    authenticator.configure_curve_callback(_DOMAIN, _OnlyKey(public))
    authenticator.start()
    socket.zap_domain = _DOMAIN.encode()
    socket.curve_publickey = public
    socket.curve_secretkey = secret
    socket.curve_server = True
    return authenticator


def secure_sender(socket: zmq.Socket, credentials: Credentials) -> None:
    public, secret = credentials.weight_keys()
    socket.curve_publickey = public
    socket.curve_secretkey = secret
    socket.curve_serverkey = public
