"""Scorers and environments in processes of their own, under limits of time and memory."""
