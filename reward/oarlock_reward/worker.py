"""A worker process. It scores on its main thread, where a scorer may use signals.

It reads a LoadRewardRequest and then ScoreSamples from a socket, and answers each with a Verdict.
A message is preceded by its length in four bytes.
"""

import json
import socket
import sys

from oarlock_common.errors import InputError
from oarlock_protos.v1.reward_pb2 import LoadRewardRequest, ScoreSample, Verdict
from oarlock_reward.function import RewardFunction


def framed(message: LoadRewardRequest | ScoreSample | Verdict) -> bytes:
    body = message.SerializeToString()
    return len(body).to_bytes(4) + body


def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    incoming = connection.makefile("rb")

    def receive() -> bytes:
        length = incoming.read(4)
        if not length:
            sys.exit(0)
        return incoming.read(int.from_bytes(length))

    request = LoadRewardRequest.FromString(receive())
    try:
        function = RewardFunction(request.scorer, request.argument_names)
    except InputError as error:
        connection.sendall(framed(Verdict(error=str(error))))
        return
    connection.sendall(framed(Verdict()))
    while True:
        sample = ScoreSample.FromString(receive())
        verdict = function.score({**json.loads(sample.arguments_json or "{}"), "completion": sample.completion})
        connection.sendall(framed(verdict))


if __name__ == "__main__":
    main()
