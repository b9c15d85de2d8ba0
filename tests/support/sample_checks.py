"""Checks that end in each possible way, for the GPU check's runner."""

import os
import time

from oarlock_learner.gpu_check.catalogue import CheckSkipped, require


def passes(bench):
    return f"process {os.getpid()}"


def is_out_of_range(bench):
    return require(False, "an error of 50% | 60%")


def is_skipped(bench):
    raise CheckSkipped("nothing to run on")


def raises(bench):
    raise RuntimeError("an illegal memory access")


def crashes(bench):
    os._exit(1)


def hangs(bench):
    time.sleep(600)
