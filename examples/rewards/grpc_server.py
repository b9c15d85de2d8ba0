"""A reward server that needs only reward.proto, and `pip install grpcio grpcio-tools`.

python grpc_server.py path/to/reward.proto 7500, and then: oarlock reward swap grpc://127.0.0.1:7500
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

proto, port = Path(sys.argv[1]).resolve(), sys.argv[2]
sys.path.insert(0, str(proto.parent))
messages, services = grpc.protos_and_services(proto.name)


class Reward(services.RewardServicer):  # type: ignore[name-defined]
    def Score(self, request: Any, context: Any) -> Any:
        answers = [str(json.loads(sample.arguments_json)["answer"]) for sample in request.samples]
        scores = [answer in sample.completion for answer, sample in zip(answers, request.samples, strict=True)]
        return messages.ScoreReply(verdicts=[messages.Verdict(score=float(score)) for score in scores])


server = grpc.server(ThreadPoolExecutor())
services.add_RewardServicer_to_server(Reward(), server)
server.add_insecure_port(f"127.0.0.1:{port}")
server.start()
server.wait_for_termination()
