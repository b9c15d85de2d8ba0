"""Fsyncs and hashes a checkpoint's files in parallel: each of a learner's services handles its ranks' files."""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path

from oarlock_common.config.auxiliary_models import is_frozen
from oarlock_common.formats import checkpoints
from oarlock_common.tasks import all_of
from oarlock_learner.service.members import Member
from oarlock_learner.service.rank_group import RankGroup
from oarlock_protos.v1.learner_pb2 import HashFilesReply, HashFilesRequest


def owner(name: str, rank_group: RankGroup, world_size: int) -> Member | None:
    """Returns the service that wrote a file or will load it, and so has it in page cache. None is the first node."""
    if auxiliary := rank_group.auxiliary_models.get(Path(name).parts[0]):
        return auxiliary
    rank = int(found[1]) % world_size if (found := re.search(r"pp_rank_(\d+)_", name)) else 0
    return next((member for member in rank_group.members if rank in member.ranks), None)


async def hash_here(request: HashFilesRequest) -> HashFilesReply:
    """Hashes, and if asked fsyncs, the files that are assigned to this service."""
    work = checkpoints.sync_and_hash if request.sync else checkpoints.hash_stored
    return HashFilesReply(hashes=await asyncio.to_thread(work, Path(request.folder), request.names))


async def hash_everywhere(
    rank_group: RankGroup, world_size: int, folder: Path, names: Sequence[str], sync: bool
) -> dict[str, str]:
    """Returns each file's hash by name, computed by the service that owns the file."""

    async def share(member: Member | None) -> HashFilesReply:
        own = [name for name in names if owner(name, rank_group, world_size) is member]
        request = HashFilesRequest(folder=str(folder), names=own, sync=sync)
        return await (member.call(member.HashFiles(request)) if member else hash_here(request))

    writers = [
        None,
        *rank_group.members,
        *(member for name, member in rank_group.auxiliary_models.items() if not is_frozen(name)),
    ]
    return {name: digest for reply in await all_of(map(share, writers)) for name, digest in reply.hashes.items()}
