"""Code that spans ranks: the ZeRO config, parameter sharding, checkpoint resharding and metric reduction."""
