"""Launchers, which start and supervise the services. A role is only ever started as a process, never imported."""
