"""Starts services. A role is only ever started as a process, never imported."""
