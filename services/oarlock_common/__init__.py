"""What every role needs. Nothing here imports torch."""
