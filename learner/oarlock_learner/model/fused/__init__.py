"""Fused operations with custom backward passes, which match the plain calculation in less time and memory."""
