"""A standing cluster, started by the real command."""

import yaml

from oarlock.client import Client


def up(job, script=None, credentials=None, **settings):
    """Returns a client. The job's own helpers then look at this cluster."""
    job.cluster = job.folder / "cluster"
    job.env["OARLOCK_CLUSTER"] = str(job.cluster)
    (job.folder / "cluster.yaml").write_text(yaml.safe_dump({"credentials": credentials, **settings}))
    job.command("up", "cluster.yaml", script=script).finish()
    return Client(job.cluster, credentials)


def submit(job, *overrides):
    return job.command("submit", "job.yaml", *overrides).finish().stdout.strip()
