"""The options and names that the command line and recipes can spell."""

import dataclasses

from farflung.choices import Catalog
from farflung.data.catalog import DATA
from farflung.data.partitions import PARTITIONS
from farflung.models.catalog import MODELS
from farflung.optim.catalog import OPTIMIZERS
from farflung.strategies.catalog import STRATEGIES
from farflung.training.options import Options
from farflung.training.schedules import SCHEDULES

FIELDS = {field.name: field for field in dataclasses.fields(Options) if "help" in field.metadata}
CATALOGS: dict[str, Catalog] = {
    "strategy": STRATEGIES,
    "optimizer": OPTIMIZERS,
    "schedule": SCHEDULES,
    "model": MODELS,
    "data": DATA,
    "partition": PARTITIONS,
}


def is_null(value: object) -> bool:
    return str(value).lower() in ("null", "none", "~")
