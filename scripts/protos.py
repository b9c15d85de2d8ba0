"""Regenerates the gRPC stubs. With --check, changes nothing and fails if they are stale."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent / "protos"


def stubs_in(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*/*_pb2*.py*")}


def generate() -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(["protoc", f"-I{ROOT}", *outputs, *map(str, sorted(ROOT.rglob("*.proto")))]):
            sys.exit("protoc failed.")
        return stubs_in(Path(out))


def main() -> None:
    fresh, present = generate(), stubs_in(ROOT)
    stale = sorted(path for path in fresh | present if fresh.get(path) != present.get(path))
    if stale and "--check" in sys.argv:
        sys.exit(f"Stale stubs: {', '.join(path.name for path in stale)}. Run `make protos`.")
    for path in stale:
        if path in fresh:
            (ROOT / path).write_bytes(fresh[path])
        else:
            (ROOT / path).unlink()


if __name__ == "__main__":
    main()
