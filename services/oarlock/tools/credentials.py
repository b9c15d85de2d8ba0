"""Makes a cluster's certificates, tokens and keys."""

import datetime
import json
import os
import secrets
from pathlib import Path

import zmq
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from oarlock_common.errors import InputError
from oarlock_common.files import atomic_write
from oarlock_common.serving.trust import SERVER_NAME, Level, token_hash

FORMAT = 1
_PEM = serialization.Encoding.PEM


def make_credentials(folder: Path, days: int = 1825) -> None:
    """Writes a folder of credentials for each access level.

    The certificate authority's key is not kept, so nothing else can be signed with it.
    """
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and a cluster may depend on what it holds. Choose a new folder.")
    authority, certificate, key = _certificates(days)
    tokens = {level.name: secrets.token_urlsafe(32) for level in Level}
    files = {f"{name}/token": token.encode() for name, token in tokens.items()}
    files |= {f"{name}/ca.pem": authority for name in tokens}
    accepted = {"format": FORMAT, "tokens": {token_hash(token): name for name, token in tokens.items()}}
    files |= {"service/accepted.json": json.dumps(accepted, indent=1).encode()}
    files |= {"service/cert.pem": certificate, "service/key.pem": key}
    files["service/weights.public"], files["service/weights.secret"] = zmq.curve_keypair()
    with atomic_write(folder) as aside:
        aside.mkdir(mode=0o700)
        for name, content in files.items():
            (aside / name).parent.mkdir(mode=0o700, exist_ok=True)
            with open(os.open(aside / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(content.strip() + b"\n")


def _certificates(days: int) -> tuple[bytes, bytes, bytes]:
    """Returns the authority's certificate, the services' certificate, and the services' private key."""
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = _name(f"Oarlock cluster {secrets.token_hex(4)}")
    now = datetime.datetime.now(datetime.UTC)

    def sign(subject: x509.Name, holder: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        # Valid from well before now, for machines whose clocks are behind.
        period = (now - datetime.timedelta(days=7), now + datetime.timedelta(days=days))
        builder = x509.CertificateBuilder(issuer, subject, holder.public_key(), x509.random_serial_number(), *period)
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(holder.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        ):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)

    unused = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
    signing_only = dict.fromkeys((*unused, "crl_sign", "encipher_only", "decipher_only"), False)
    authority = sign(issuer, signer, x509.BasicConstraints(True, 0), x509.KeyUsage(key_cert_sign=True, **signing_only))
    certificate = sign(
        _name(SERVER_NAME),
        key,
        x509.BasicConstraints(False, None),
        x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    )
    return (
        authority,
        certificate,
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
