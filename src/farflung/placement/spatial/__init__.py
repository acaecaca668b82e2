"""Tensors that are split among the devices of a node, by batch, height and width."""
