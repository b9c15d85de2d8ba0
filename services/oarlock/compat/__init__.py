"""Turns the command lines of OpenRLHF, veRL, TRL and run_mlm.py into jobs. Nothing in the core imports this."""
