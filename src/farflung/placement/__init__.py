"""Nodes of several devices: replicated weights, FSDP2 and XLA. `nodes.placement` has the base, of one device."""
