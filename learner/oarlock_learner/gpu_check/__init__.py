"""Checks and times the learner on one GPU: python -m oarlock_learner.gpu_check"""
