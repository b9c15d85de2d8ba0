"""What spans ranks: ZeRO's config and shards, and sums of metrics."""
