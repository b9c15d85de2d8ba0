"""Turns a job file into validated settings, with their defaults and any custom code."""
