"""Passes with their own backward, which give the plain calculation's numbers in less time and memory."""
