"""Weights that `fully_shard` spreads over the devices of a node. It is slow to import, so only such runs do."""
