"""Rate limits, concurrency limits, retries and API keys for calls to a remote reward."""

import asyncio
import os
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import Field

from oarlock_common.config.section import Float, Int, Section
from oarlock_common.errors import InputError
from oarlock_reward.user_code import printable
from oarlock_reward.workers.handler import Unusable

T = TypeVar("T")

_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 30
_FIRST_HOLD_S = 1
_LONGEST_RETRY_AFTER_S = 300


class RemoteOptions(Section):
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    timeout_s: Float = Field(default=180, gt=0)
    attempts: Int = Field(default=5, ge=1)
    rate_limit_patience_s: Float = Field(default=600, ge=0)
    max_concurrent: Int = Field(default=32, ge=1, le=1024)
    requests_per_minute: Float | None = Field(default=None, gt=0)


class TransientError(Exception):
    """A transient failure, which a retry may not meet."""

    def __init__(self, problem: str, retry_after_s: float | None = None) -> None:
        super().__init__(problem)
        self.retry_after_s = retry_after_s


class RateLimited(TransientError):
    """The server is rate limiting. Within `rate_limit_patience_s`, this does not use up an attempt."""


class Calls:
    def __init__(self, options: RemoteOptions, usual_key_env: str = "") -> None:
        self._options = options
        self._slots = asyncio.Semaphore(options.max_concurrent)
        self._gate = asyncio.Lock()
        self._next_at = self._held_until = 0.0
        self._limited_since: float | None = None
        self.key = os.environ.get(options.api_key_env or usual_key_env, "").strip()
        if options.api_key_env and not self.key:  # Not by name, in case the key itself was given in its place.
            raise InputError("The variable that api_key_env names is not set where the reward service runs.")
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError("Its key has a line break or other character that no header can hold. Mend the variable.")

    async def make(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Runs `attempt` with retries, and raises Unusable once the attempts are used up.

        Time spent queued behind the rate or concurrency limit counts toward no timeout.
        """
        tries = 0
        while True:
            try:
                async with self._slots:
                    await self._wait_for_turn()
                    try:
                        async with asyncio.timeout(self._options.timeout_s):
                            result = await attempt()
                    except TransientError as error:
                        # Back off while still holding the slot, so that the next call waits too.
                        self._hold_all(error)
                        raise
                self._limited_since = None
                return result
            except TimeoutError:
                failure = TransientError(f"no answer within {self._options.timeout_s:g} s")
            except TransientError as error:
                failure = error
            if isinstance(failure, RateLimited) and self._limited_s() < self._options.rate_limit_patience_s:
                continue
            tries += 1
            if tries == self._options.attempts:
                raise Unusable(f"failed in {tries} tries: {failure}")
            await asyncio.sleep(min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** min(tries, 9)) * random.uniform(0.25, 1))

    def _hold_all(self, failure: TransientError) -> None:
        """Delays every call, since a rate limit or a `Retry-After` applies to the whole server."""
        hold_s = failure.retry_after_s or 0.0
        if isinstance(failure, RateLimited):
            self._limited_since = _now() if self._limited_since is None else self._limited_since
            if not hold_s and self._limited_s() < self._options.rate_limit_patience_s:
                hold_s = min(_LONGEST_PAUSE_S, max(_FIRST_HOLD_S, self._limited_s()))  # So it doubles each time.
        self._held_until = max(self._held_until, _now() + hold_s)

    def _limited_s(self) -> float:
        """Seconds for which the server has been rate limiting, with no call let through."""
        return 0 if self._limited_since is None else _now() - self._limited_since

    async def _wait_for_turn(self) -> None:
        async with self._gate:
            while (wait_s := max(self._next_at, self._held_until) - _now()) > 0:
                if self._held_until - _now() > _LONGEST_RETRY_AFTER_S:
                    raise Unusable(f"failed: the server asked not to be called for another {wait_s:.0f} s")
                await asyncio.sleep(wait_s)
            if rate := self._options.requests_per_minute:
                self._next_at = _now() + 60 / rate

    def quoted(self, text: str) -> str:
        """Returns a server's text shortened for a log, without the API key, which the server may have echoed."""
        return printable(" ".join(self.without_key(text).split())[:200])

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "[key]") if self.key else text


def _now() -> float:
    return asyncio.get_running_loop().time()
