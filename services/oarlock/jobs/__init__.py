"""Turns a job file into checked settings, with their defaults and the user's code."""
