"""Checks a run's records against the guarantees. It shares no logic with the code that wrote them."""
