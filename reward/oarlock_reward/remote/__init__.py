"""Rewards that other servers give."""
