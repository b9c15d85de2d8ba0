"""What a seed stands for: a small GRPO job, and the faults that it meets."""

import random
from dataclasses import dataclass

# The orchestrator's fault points, with about how often a job passes each.
FAULT_POINTS = {
    "group_stored": 8,
    "writing_batch": 4,
    "logged": 4,
    "trained": 4,
    "committing": 4,
    "committed": 4,
    "renamed": 3,
    "pruning": 2,
    "swapping": 1,
    "swapped": 1,
}
# The simulation adds a point after each of the orchestrator's syncs to disk and ledger transactions.
DISK_POINTS = {"synced": 24, "transaction": 24}
# Sending a call is a point too, under the method's name.
CALLS = {
    "Load": 5,
    "Step": 4,
    "Save": 3,
    "Export": 1,
    "Publish": 4,
    "ReceiveWeights": 12,
    "RelayWeights": 4,
    "Generate": 10,
    "Add": 2,
    "Score": 10,
    "Register": 30,
}
_POINTS = FAULT_POINTS | DISK_POINTS | CALLS
_REPEATABLE = ("Step", "Save", "ReceiveWeights", "Generate", "Score")
NETWORK_FAULTS = ("lose request", "lose reply", "delay request", "delay reply", "duplicate")
_ROLES = ("learner", "learner", "rollout", "reward")
_REWARDS = ("first", "second", "third", "broken")
# Each action's weight, and its possible targets.
ACTIONS = {
    "crash": (6, [""]),
    "kill": (6, ["orchestrator", "orchestrator", *_ROLES]),
    "kill engine": (2, _ROLES),
    "freeze": (2, ["orchestrator", *_ROLES]),
    "drain": (1, _ROLES),
    "corrupt": (1, ["rollout"]),
    "rescale": (2, ["rollout", "reward"]),
    "stop": (2, ["orchestrator", "all"]),
    "swap": (3, _REWARDS),
    "rollback": (2, [""]),
    "shadow": (1, _REWARDS),
    **dict.fromkeys(NETWORK_FAULTS, (1, [""])),
}


@dataclass(frozen=True)
class Fault:
    """It strikes `after_s` after the `nth` pass of `point`. A crash or a network fault strikes at the point itself."""

    action: str
    point: str
    nth: int = 1
    target: str = ""
    after_s: float = 0
    lasts_s: float = 1  # A delay, a freeze, or the time until a restart.


@dataclass(frozen=True)
class Schedule:
    seed: int
    faults: tuple[Fault, ...] = ()
    steps: int = 4
    rows: int = 5
    max_staleness: int = 1
    replicas: int = 2
    reward_services: int = 1
    checkpoint_every: int = 2
    checkpoints_kept: int = 1
    evaluates: bool = False
    replace_tied: int = 0
    take_turns: bool = False
    shared_memory: bool = False
    exact_replay: bool = True  # Otherwise a replay gives weights that differ in rounding, as on a GPU.
    bad_row: int | None = None  # Its prompt crashes any replica's engine.
    protocol: int = 1  # 0 is the first release's: no packed tokens, relays or patches.
    machines: int = 0  # Of the replicas, apart from the learner's. 0: they are on the learner's.
    is_large: bool = False  # Its groups are written to the batch log as they finish.


def draw(seed):
    rng = random.Random(f"schedule {seed}")
    faults = [_fault(rng) for _ in range(rng.randint(1, 6))]
    if any(fault.action == "rollback" or fault.point in ("swapping", "swapped") for fault in faults):
        faults.append(Fault("swap", "Generate", rng.randint(1, 4), "second"))
    max_staleness = rng.choice([0, 1, 1, 2])
    return Schedule(
        seed,
        tuple(faults),
        steps=rng.randint(3, 5),
        rows=rng.randint(4, 7),
        max_staleness=max_staleness,
        replicas=rng.choice([1, 1, 2, 2, 2, 5]),
        reward_services=rng.choice([1, 1, 2]),
        checkpoint_every=rng.randint(1, 3),
        checkpoints_kept=rng.randint(1, 2),
        evaluates=rng.random() < 0.25,
        replace_tied=int(rng.random() < 0.2),
        take_turns=not max_staleness and rng.random() < 0.3,
        shared_memory=rng.random() < 0.5,
        exact_replay=rng.random() < 0.7,
        bad_row=rng.randrange(4) if rng.random() < 0.04 else None,
        protocol=int(rng.random() < 0.85),
        machines=rng.choice([0, 2, 5]),
        is_large=rng.random() < 0.3,
    )


def _fault(rng):
    [action] = rng.choices(list(ACTIONS), [weight for weight, _ in ACTIONS.values()])
    if action == "crash":
        points = [*FAULT_POINTS, *DISK_POINTS, *DISK_POINTS]
    elif action in NETWORK_FAULTS:
        points = _REPEATABLE if action == "duplicate" else list(CALLS)
    else:
        points = list(_POINTS)
    point = rng.choice(points)
    return Fault(
        action,
        point,
        nth=rng.randint(1, _POINTS[point]),
        target=rng.choice(ACTIONS[action][1]),
        after_s=round(rng.choice([0, 0.05, 0.5, 3]) * rng.random(), 3),
        lasts_s=rng.choice([0.1, 0.1, 1, 1, 4, 14]),  # The longest outlasts a lease.
    )
