"""`oarlock audit`: checks a run's records against the guarantees (G1 and so on) in docs/guarantees.md.

It shares no logic with the code that wrote the records.
"""
