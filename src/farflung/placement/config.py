"""The options that spread a run over processes, and a node over devices."""

from typing import Annotated, Any

import torch
from pydantic import Field

from farflung._util.declarations import BelongsTo, Config, Need, per_host, resumable
from farflung._util.validation import (
    MOST_PROCESSES,
    Count,
    is_null,
)
from farflung.placement.mesh import Mode

Processes = Annotated[Count, Field(le=MOST_PROCESSES)]

DEVICES = Need("devices_per_node", "needs several devices per node. Raise devices_per_node.", lambda count: count > 1)


def _device_count(sharding: object) -> dict[str, Any]:
    """`none` stands for one device per node."""
    return {"devices_per_node": None} if is_null(sharding) else {}


class ShardingConfig(Config):
    """The processes and devices, and how a node's work is divided among them."""

    processes: Processes | None = resumable(
        None,
        "how many to start on this host",
        unset="1, or one per sharded device",
        belongs_to=[BelongsTo("devices_per_node"), BelongsTo("sharding")],
    )
    devices_per_node: Processes = resumable(1, "devices that share each node's work")
    sharding: Annotated[list[Mode], Field(min_length=1)] = resumable(
        ["batch"],
        "any of batch, spatial, conv, linear and weights",
        optional=True,
        metavar="MODE",
        also_takes=Mode,
        needs=[DEVICES],
        also_sets=_device_count,
    )
    mesh: str | None = resumable(
        None,
        "how they divide the batch, height and width, such as 1x2x2",
        metavar="BxHxW",
        needs=[DEVICES],
        belongs_to=[BelongsTo("devices_per_node"), BelongsTo("sharding")],
    )
    device: str = per_host(
        "auto", "cpu, cuda, cuda:N, mps, xla or another accelerator; auto takes torch's own", also_takes=torch.device
    )
