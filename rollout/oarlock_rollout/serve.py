"""Starts vLLM's OpenAI-compatible server, with defaults that suit the local device.

python -m oarlock_rollout.serve MODEL [VLLM_ARGUMENTS...]
"""

import json
import os
import sys
from pathlib import Path

from oarlock_common.process import devices
from oarlock_rollout import environment


def main() -> None:
    on_cpu = environment.prepare(devices.cpu_cores())
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    defaults = []
    (model, *arguments) = sys.argv[1:]
    if on_cpu:  # vLLM's defaults would compile for minutes, and claim nearly all of the machine's memory.
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
        defaults = ["--enforce-eager", "--gpu-memory-utilization=0.01", "--max-model-len=auto"]
        config = json.loads(Path(model, "config.json").read_bytes())
        if (config.get("dtype") or config.get("torch_dtype")) == "float32":  # vLLM would round fp32 weights to 16 bits.
            defaults.append("--dtype=float32")
    # What `vllm serve` does. That command itself fails where the package has another name, as vllm-cpu has.
    parser = FlexibleArgumentParser(prog="vllm")
    command = ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    options = parser.parse_args(["serve", model, *defaults, *arguments])  # A repeated option's last value wins.
    command.validate(options)
    command.cmd(options)


if __name__ == "__main__":
    main()
