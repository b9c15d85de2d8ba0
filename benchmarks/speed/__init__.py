"""Oarlock against TRL, on the same work."""
