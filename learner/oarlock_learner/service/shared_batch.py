"""A batch on one of the learner's machines. Its packed tokens are in shared memory, where each rank reads its share."""

import mmap
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field

from oarlock_common.errors import UnavailableError
from oarlock_common.formats.packed_tokens import examples_in
from oarlock_common.weight_sync import shared_file
from oarlock_common.weight_sync.shared_file import SharedFile
from oarlock_protos.v1.learner_pb2 import Example, StepChunk, StepHeader


@dataclass
class SharedBatch:
    """A call's chunks, as a service passes them to its ranks. They can be read for as long as this object lives."""

    chunks: list[StepChunk] = field(default_factory=list)
    _file: SharedFile | None = None

    @property
    def header(self) -> StepHeader:
        return self.chunks[0].header if self.chunks else StepHeader()

    @classmethod
    async def receive(cls, stream: AsyncIterator[StepChunk]) -> "SharedBatch":
        batch = cls()
        async for chunk in stream:
            chunk.ClearField("shared")
            if tokens := chunk.tokens:
                batch._file = file = batch._file or SharedFile()
                chunk = _without_tokens(chunk)
                chunk.MergeFrom(
                    StepChunk(shared=file.address, shared_at=file.append(tokens), shared_length=len(tokens))
                )
            batch.chunks.append(chunk)
        return batch


def can_share_with_parent() -> bool:
    """Whether a rank can open its service's files. A restricted /proc, or a Python with capabilities, forbids that."""
    return os.access(f"/proc/{os.getppid()}/fd", os.R_OK | os.X_OK)


def _without_tokens(chunk: StepChunk) -> StepChunk:
    """Returns a copy, since clearing a field frees nothing."""
    return StepChunk(header=chunk.header if chunk.HasField("header") else None, examples=chunk.examples)


def _with_their_bytes(chunks: Iterable[StepChunk]) -> Iterator[tuple[StepChunk, memoryview]]:
    whole = None
    for chunk in chunks:
        if not chunk.HasField("shared"):
            yield chunk, memoryview(chunk.tokens)
            continue
        if whole is None:
            with shared_file.reading(chunk.shared) as file:
                if not file:
                    raise UnavailableError("A rank cannot open the batch that its service holds in shared memory.")
                whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        yield chunk, whole[chunk.shared_at : chunk.shared_at + chunk.shared_length]


def examples_of(chunks: Iterable[StepChunk]) -> list[Example]:
    return [example for chunk, tokens in _with_their_bytes(chunks) for example in examples_in(chunk, tokens)]


def for_another_machine(chunks: Iterable[StepChunk]) -> Iterator[StepChunk]:
    """Yields the chunks with their tokens in them again."""
    for chunk, tokens in _with_their_bytes(chunks):
        if chunk.HasField("shared"):
            chunk = _without_tokens(chunk)
            chunk.tokens = tokens.tobytes()
        yield chunk
