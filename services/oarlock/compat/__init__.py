"""`oarlock import`: translates command lines of OpenRLHF, veRL, TRL and run_mlm.py (the "peers") into jobs.

Nothing in the core imports this.
"""
