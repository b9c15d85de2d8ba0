"""Checks that the model hub (Hugging Face or ModelScope) can be reached."""

import os
import ssl
from collections.abc import Iterator
from urllib.parse import urlsplit

from oarlock.hub.hubs import is_offline
from oarlock.tools.doctor.finding import Finding, ok
from oarlock_common.process.environment import NO_TELEMETRY

_TIMEOUT_S = 10


def reachable(hub: str, needed: bool) -> Iterator[Finding]:
    """Checks that the hub answers, using the Hub's client with its proxies and certificates. No token is sent."""
    if is_offline():
        yield ok("Offline mode is on, so only cached and local files are used.")
        return
    os.environ.update(NO_TELEMETRY)
    from huggingface_hub import constants, get_session

    variable = "MODELSCOPE_ENDPOINT" if hub == "modelscope" else "HF_ENDPOINT"
    address = os.environ.get(variable, "https://www.modelscope.cn") if hub == "modelscope" else constants.ENDPOINT
    name = urlsplit(address).netloc.rpartition("@")[2] or variable  # Without any password.
    fix = f"Check the network and HTTPS_PROXY, point {variable} at a mirror, or use local folders and HF_HUB_OFFLINE=1."
    try:
        status = get_session().head(address, timeout=_TIMEOUT_S, follow_redirects=False).status_code
    except Exception as error:
        problem = f"cannot be reached ({type(error).__name__})"
        if certificate := _certificate_error(error):
            problem = f"has a certificate that is not trusted ({certificate.verify_message})"
            fix = (
                "If a proxy of yours signs it, set SSL_CERT_FILE to a bundle with its authority. Check the clock, too."
            )
    else:
        if status < 500:
            yield ok(f"{name} answers")
            return
        problem = f"answers with the status {status}"
    yield Finding("error" if needed else "warning", f"{name} {problem}.", fix)


def _certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error if isinstance(error, ssl.SSLCertVerificationError) else None
