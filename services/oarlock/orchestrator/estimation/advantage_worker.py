"""The process that runs a custom advantage function. Requests and replies are lines of JSON on a socket."""

import json
import socket
import sys

from oarlock.orchestrator.estimation.advantages import advantages
from oarlock_common.config.custom_functions import custom_function
from oarlock_common.config.objective_settings import LossSettings
from oarlock_common.errors import InputError


def main() -> None:
    with socket.socket(fileno=int(sys.argv[1])).makefile("rw") as connection:
        loss = LossSettings()
        for request in map(json.loads, connection):
            try:
                if "loss" in request:
                    custom_function(loss := LossSettings.model_validate(request["loss"]), "advantage")
                reply: object = advantages(request["rewards"], request["lengths"], loss) if "rewards" in request else []
            except InputError as error:
                reply = str(error)
            print(json.dumps(reply), file=connection, flush=True)


if __name__ == "__main__":
    main()
