"""The socket protocol between the reward service and a worker.

Every message is a frame: its length in four bytes, and then its bytes. The service sends a LoadRewardRequest and a
Part, and the worker replies with its Traits. From then on the service sends a count and that many requests, and the
worker replies to each, in any order, with a frame that begins with the request's index.
"""

from pydantic import BaseModel


class Traits(BaseModel):
    """What a worker reports about its handler once it has loaded, or failed to."""

    error: str = ""  # Why it could not load.
    description: str = ""
    whole_groups: bool = False  # If true, a request holds a whole group; otherwise one sample.
    together: int = 1  # How many requests it can work on at once.
    needs_query: bool = False


def number(value: int) -> bytes:
    return value.to_bytes(4)


def framed(body: bytes) -> bytes:
    return number(len(body)) + body
