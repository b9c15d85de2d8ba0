"""The learner service: weights, optimiser and objectives, on a gang of DeepSpeed ranks."""
