"""The learning rate schedule: warmup, then constant, linear or cosine."""

import math

from oarlock_common.config.settings import TrainSettings


def learning_rate(train: TrainSettings, step: int, last_step: int) -> float:
    """Returns the learning rate for all the updates of `step`, counted from 1. The first warmup step gets 0."""
    done = step - 1
    warmup = train.warmup_steps or math.ceil(round(train.warmup_ratio * last_step, 9))
    if done < warmup:
        return train.lr * done / warmup
    progress = (done - warmup) / max(1, last_step - warmup)
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return train.lr * (1 - (1 - train.min_lr_ratio) * (1 - remaining[train.schedule]))
