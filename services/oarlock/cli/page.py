import signal
import sys
from typing import Annotated

import typer
from prometheus_client import CollectorRegistry

from oarlock.cli.records import Run
from oarlock.launch.roles import require_libraries
from oarlock.records.run_folder import RunFolder, open_ledger
from oarlock_common.serving.metrics_server import MetricsServer
from oarlock_protos.v1.orchestrator_pb2 import JobStatus, StatusReply


def page(run: Run, port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 0) -> None:
    """Show a run folder's curves and samples in a browser, on this machine. It prints the address."""
    require_libraries("orchestrator")
    from oarlock.web import site

    with open_ledger(folder := RunFolder(run.absolute())):
        job = JobStatus(id=run.resolve().name, state="on disk", output_dir=str(folder.root))
    server = MetricsServer("127.0.0.1", port, CollectorRegistry(), None)
    server.routes = site.routes(lambda: StatusReply(jobs=[job]))
    print(f"http://127.0.0.1:{server.server_port}/", flush=True)
    print("Ctrl-C ends it.", file=sys.stderr)
    signal.pause()
