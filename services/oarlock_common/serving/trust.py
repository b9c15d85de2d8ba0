"""Credentials: the TLS certificates and access tokens that services and clients authenticate with.

A folder made by `oarlock credentials` has the cluster's `ca.pem` and one `token`. The services' folder also has their
certificate and key, the hashes of the tokens that they accept, and the weight channel's key pair.
"""

import enum
import functools
import hashlib
import hmac
import json
import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from oarlock_common.errors import DeniedError, InputError

VARIABLE = "OARLOCK_CREDENTIALS"
# Every service has one certificate under this name, so a replica on a new host needs no new one.
SERVER_NAME = "oarlock"


class Level(enum.IntEnum):
    """A token's access level. Each level includes the lower ones."""

    read = 1
    submit = 2
    service = 3


def token_hash(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Credentials:
    folder: Path

    @property
    def is_a_clients(self) -> bool:
        return (self.folder / "token").exists() and not (self.folder / "key.pem").exists()

    def read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
        except OSError as error:
            wanted = "`service`, `submit` or `read` folder" if name in ("ca.pem", "token") else "`service` folder"
            raise InputError(
                f"Cannot read {self.folder / name}: {error.strerror}. Give the {wanted} from `oarlock credentials`."
            ) from None

    @functools.cached_property
    def authorization(self) -> str:
        token = self.read("token").decode(errors="replace")
        if not (token.isascii() and token.isprintable()):
            raise InputError(f"{self.folder / 'token'} is not a token. Copy it again from the cluster's credentials.")
        return f"Bearer {token}"

    @functools.cached_property
    def accepted(self) -> dict[str, Level]:
        """The access level of each accepted token, by the token's hash."""
        try:
            return {digest: Level[name] for digest, name in json.loads(self.read("accepted.json"))["tokens"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{self.folder / 'accepted.json'} is damaged. Restore it, or make new credentials."
            ) from None

    def admit(self, authorization: str, needed: Level) -> None:
        offered = token_hash(authorization.removeprefix("Bearer "))
        levels = [level for digest, level in self.accepted.items() if hmac.compare_digest(digest, offered)]
        if not levels:
            raise DeniedError("The token is missing or wrong. Pass --credentials with a folder of this cluster's.")
        if levels[0] < needed:
            raise DeniedError(f"This needs the {needed.name} credential, and the {levels[0].name} one was given.")

    def server_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.folder / "cert.pem", self.folder / "key.pem")
        except OSError as error:
            raise InputError(
                f"{self.folder} has no usable cert.pem and key.pem ({error.strerror}). A service needs the `service` "
                "folder from `oarlock credentials`."
            ) from None
        return context

    def weight_keys(self) -> tuple[bytes, bytes]:
        """Returns the weight channel's public and secret CURVE keys, which both ends use."""
        return self.read("weights.public"), self.read("weights.secret")


def credentials(folder: str | Path | None = None) -> Credentials | None:
    """Returns the credentials in `folder`, or else in OARLOCK_CREDENTIALS, or None.

    The parent folder, which has all three levels, stands for its `service` folder.
    """
    folder = folder or os.environ.get(VARIABLE)
    if not folder:
        return None
    path = Path(folder).expanduser().absolute()
    return Credentials(path / "service" if (path / "service").is_dir() else path)
