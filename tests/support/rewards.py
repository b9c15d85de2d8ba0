"""A real reward service to load scorers into, and HTTP servers for it to call."""

import contextlib
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc

from oarlock.jobs.job_file import build_reward
from oarlock.jobs.scorers import pinned, read_scorer
from oarlock_common.errors import InputError
from oarlock_protos.v1 import reward_pb2 as pb

ROW = {"prompt": "p", "answer": "007", "level": 3}


class Rewards:
    _jobs = itertools.count()

    def __init__(self, stub, folder):
        self.stub, self.folder = stub, folder

    def file(self, source, name="reward.py"):
        (self.folder / name).write_text(source)
        return str(self.folder / name)

    def take_job(self, row=ROW, workers=1, timeout_s=60, **more):
        self.job, self.row = f"job-{next(self._jobs)}", row
        with _refusals():
            self.stub.Load(
                pb.LoadRewardRequest(job_id=self.job, argument_names=row, workers=workers, timeout_s=timeout_s, **more)
            )

    def load(self, reward, *options, **job):
        """Returns the scorer's traits."""
        self.take_job(**job)
        with _refusals():
            scorer = pinned(read_scorer(build_reward(reward, options)))
            return self.stub.Add(pb.AddScorerRequest(job_id=self.job, scorer=scorer))

    def function(self, source, *options, name="f", **job):
        return self.load(f"{self.file(source)}:{name}".removesuffix(":"), *options, **job)

    def verdicts(self, *completions, row=None, data_source="sums"):
        samples = [
            pb.ScoreSample(
                completion=text,
                arguments_json=json.dumps(row or self.row),
                data_source=data_source,
                completion_ids=text.encode(),
                rendered_prompt="<s>p",
                query=f"<s>p{text}</s>",
            )
            for text in completions
        ]
        request = pb.ScoreRequest(job_id=self.job, samples=samples, step=4, last_step=9, max_new_tokens=8)
        return self.stub.Score(request, timeout=200).verdicts

    def scores(self, *completions, **options):
        """Each a number, or the reason why there is none."""
        return [v.score if v.HasField("score") else v.error for v in self.verdicts(*completions, **options)]


@contextlib.contextmanager
def _refusals():
    try:
        yield
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error
        raise InputError(error.details()) from None


class HttpServer(contextlib.AbstractContextManager):
    """On loopback. `answer(body)` gives the reply: JSON, bytes, or a tuple of status, either of those, and headers."""

    def __init__(self):
        self.requests, self.answer, outer = [], None, self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
                outer.requests.append({"at": time.monotonic(), "path": self.path, "body": body, **self.headers})
                reply = outer.answer(body)
                status, reply, headers = reply if isinstance(reply, tuple) else (200, reply, {})
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    for header in headers.items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 128})(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
