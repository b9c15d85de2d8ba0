"""The built-in scorers. Each is a plain reward function."""

from oarlock_reward.scorers.gsm8k import gsm8k

BUILT_IN = {"gsm8k": gsm8k}
