"""What the service and a worker say to each other over their socket.

Every message is a frame: its length in four bytes, and then its bytes. The service sends a LoadRewardRequest and a
Part, and the worker answers with its Traits. From then on the service sends a count and so many requests, and the
worker answers each of those, in any order, with a frame that begins with the request's index.
"""

from pydantic import BaseModel


class Traits(BaseModel):
    error: str = ""  # Why it could not load.
    description: str = ""
    whole_groups: bool = False  # A request has a group, and not just one sample.
    together: int = 1  # How many requests it can work on at once.
    needs_query: bool = False


def number(value: int) -> bytes:
    return value.to_bytes(4)


def framed(body: bytes) -> bytes:
    return number(len(body)) + body
