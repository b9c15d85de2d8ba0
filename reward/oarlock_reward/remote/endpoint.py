"""An HTTP client for remote rewards that exchange JSON."""

import contextlib
import email.utils
import ipaddress
import json
import time
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from oarlock_reward.remote.calls import Calls, RateLimited, RemoteOptions, TransientError
from oarlock_reward.workers.handler import Unusable

MAX_REPLY_BYTES = 16 << 20
_TRANSIENT = (408, 409, 425, 429)
_LASTING = ("insufficient_quota", "Request too large")  # OpenAI gives these a 429 too, but waiting does not help.


class Endpoint:
    def __init__(self, url: str, options: RemoteOptions, usual_key_env: str = "") -> None:
        self._calls = Calls(options, usual_key_env)
        self._is_local = _is_loopback(urlsplit(url).hostname or "")
        self._session: aiohttp.ClientSession | None = None

    async def ask(self, url: str, body: Any = None) -> Any:
        """POSTs `body`, or GETs if there is none, and returns the parsed JSON. Raises Unusable on failure."""
        return await self._calls.make(lambda: self._attempt(url, body))

    async def _attempt(self, url: str, body: Any) -> Any:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            trust_env=not self._is_local,
            headers={"Authorization": f"Bearer {self._calls.key}"} if self._calls.key else {},
        )
        data = bytearray()
        try:
            # A redirect would take the samples, and the key, to a server that the user did not name.
            async with self._session.request("POST" if body else "GET", url, json=body, allow_redirects=False) as reply:
                async for chunk in reply.content.iter_any():
                    data += chunk
                    if len(data) > MAX_REPLY_BYTES:
                        raise Unusable(f"sent a reply of over {MAX_REPLY_BYTES >> 20} MiB")
        except (aiohttp.ClientError, OSError) as error:
            raise TransientError(self._calls.quoted(str(error) or type(error).__name__)) from None
        text = data.decode("utf-8-sig", errors="replace")
        if reply.status in _TRANSIENT or reply.status >= 500:
            failure = (
                RateLimited if reply.status == 429 and not any(sign in text for sign in _LASTING) else TransientError
            )
            raise failure(
                f"HTTP {reply.status}: {self._calls.quoted(text)}", retry_after(reply.headers.get("Retry-After"))
            )
        if reply.status >= 300:
            raise Unusable(f"answered HTTP {reply.status}: {self._calls.quoted(text)}")
        try:
            # A short key, such as a local server's "EMPTY", may occur by chance in a valid reply: leave it.
            return json.loads(self._calls.without_key(text) if len(self._calls.key) >= 16 else text)
        except (ValueError, RecursionError):
            raise Unusable(f"did not answer in JSON: {self._calls.quoted(text)}") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def retry_after(header: str | None) -> float | None:
    """Parses a `Retry-After` header, which holds seconds or a date, into seconds."""
    with contextlib.suppress(ValueError, TypeError):
        return seconds if 0 <= (seconds := float(header or "")) < 1e9 else None
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return max(0, email.utils.parsedate_to_datetime(header or "").timestamp() - time.time())
    return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
