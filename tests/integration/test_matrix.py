"""Runs every cell of the matrix in docs/combinations.md. One that is allowed must give the simulator's weights.

The column for XLA is in devices/test_xla.py.
"""

import dataclasses
import functools

import pytest
from children import on_ranks, started_ranks
from features import FEATURES, SHARDS, STEPS, assert_as_the_docs_say, each_feature, inner_optimizer, model, trained
from helpers import cross_entropy
from live_runs import TOKEN, Cluster, until
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import farflung

pytestmark = pytest.mark.slow

ASYNCHRONOUS = "asynchronous strategies"
SHARDED = {"devices_per_node": 2, "sharding": "weights"}
simulated = functools.cache(trained)


def for_own_shards(feature):
    """Under `wrap`, top-k chooses within each rank's shards. So only one that keeps all equals the simulator's."""
    strategy = FEATURES[feature]["strategy"]
    return {"strategy": dataclasses.replace(strategy, density=1.0)} if getattr(strategy, "compress", None) else {}


def simulated_for_own_shards(feature):
    return trained(feature, **for_own_shards(feature)) if for_own_shards(feature) else simulated(feature)


def own_loop(feature, mesh=None, **way):
    module = model()
    options = {key: value for key, value in FEATURES[feature].items() if key != "optimizer"}
    if mesh:
        fully_shard(module, mesh=mesh)
        options |= for_own_shards(feature)
    optimizer = farflung.wrap(module, inner_optimizer(feature, module), schedule_steps=STEPS, **options, **way)
    share = slice(mesh.get_local_rank(), None, mesh.size()) if mesh else slice(None)
    while optimizer.steps < STEPS:
        start = 4 * optimizer.node_steps
        optimizer.zero_grad()
        cross_entropy(module, [each[share] for each in SHARDS[optimizer.node][start : start + 4]]).backward()
        optimizer.step()
    weights = optimizer.consensus()
    optimizer.leave()
    return weights


def folder_of(root, feature, node=0):
    return root / f"{list(FEATURES).index(feature)}-{node}"


def live_loop(feature, root, node, join, mesh=None):
    weights = own_loop(feature, mesh, join=join, node=node, num_nodes=2, out=folder_of(root, feature, node))
    if not mesh or mesh.get_local_rank() == 0:
        (folder_of(root, feature, node) / "left").touch()
    until((folder_of(root, feature, 1 - node) / "left").exists)  # Or the next run would meet this one.
    return weights


def test_one_process():
    assert_as_the_docs_say("one process", each_feature(simulated), functools.partial(trained, engine="loop"))


@pytest.mark.parametrize(
    ("ranks", "ways"),
    [
        (2, {"processes": trained, "wrap": own_loop}),
        (
            4,
            {
                "split batch": functools.partial(trained, devices_per_node=2),
                "sharded": functools.partial(trained, **SHARDED),
                "wrap, sharded": lambda feature: own_loop(feature, shard_mesh()),
            },
        ),
    ],
    ids=["two ranks", "four ranks"],
)
def test_under_torchrun(ranks, ways):
    for outcomes in on_ranks(lambda rank: {way: each_feature(run) for way, run in ways.items()}, ranks):
        assert isinstance(outcomes, dict), outcomes
        for way in ways:
            expected = simulated_for_own_shards if way == "wrap, sharded" else simulated
            assert_as_the_docs_say(way, outcomes[way], expected)


def shard_mesh(made=[]):  # noqa: B006 - each process makes its groups once
    if not made:
        made.append(init_device_mesh("cpu", (2, 2), mesh_dim_names=("node", "shard"))["shard"])
    return made[0]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("FARFLUNG_RUN_TOKEN", TOKEN)
    with Cluster(tmp_path) as cluster:
        cluster.coordinator("--min-hosts 2")
        yield cluster


def test_live_and_replayed(cluster, tmp_path):
    def host(node, join):
        return each_feature(lambda each: trained(each, join=join, nodes=node, out=folder_of(tmp_path, each, node)))

    hosts = [cluster.start("hosts", functools.partial(host, node, cluster.address)) for node in range(2)]
    live = [each.outcome() for each in hosts]
    replayed = each_feature(lambda feature: trained(feature, replay=folder_of(tmp_path, feature)))
    assert_as_the_docs_say("replay", replayed, live[0].get)
    expected = {feature: simulated(feature) for feature in FEATURES} | {ASYNCHRONOUS: replayed[ASYNCHRONOUS]}
    for outcomes in live:
        assert_as_the_docs_say("live", outcomes, expected.get)


def test_live_and_sharded(cluster):
    def host(node, join, rank):
        return each_feature(lambda feature: trained(feature, join=join, nodes=node, **SHARDED))

    hosts = [cluster.enter_context(started_ranks(functools.partial(host, node, cluster.address))) for node in range(2)]
    for rank in (*hosts[0], *hosts[1]):
        assert_as_the_docs_say("live, sharded", rank.outcome(), simulated)


def test_wrap_live_and_sharded(cluster, tmp_path):
    def host(node, join, rank):
        mesh = init_device_mesh("cpu", (2,))
        return each_feature(lambda feature: live_loop(feature, tmp_path, node, join, mesh))

    hosts = [cluster.enter_context(started_ranks(functools.partial(host, node, cluster.address))) for node in range(2)]
    for rank in (*hosts[0], *hosts[1]):
        assert_as_the_docs_say("wrap, live, sharded", rank.outcome(), simulated_for_own_shards)


def test_wrap_live_and_replayed(cluster, tmp_path):
    def host(node, join):
        return each_feature(lambda feature: live_loop(feature, tmp_path, node, join))

    def replay(rank):
        return each_feature(lambda feature: own_loop(feature, replay=folder_of(tmp_path, feature)))

    def expected(feature):
        return trained(feature, replay=folder_of(tmp_path, feature)) if feature == ASYNCHRONOUS else simulated(feature)

    hosts = [cluster.start("hosts", functools.partial(host, node, cluster.address)) for node in range(2)]
    for outcomes in [each.outcome() for each in hosts]:
        assert_as_the_docs_say("wrap, live", outcomes, expected)
    for outcomes in on_ranks(replay):
        assert_as_the_docs_say("wrap, replay", outcomes, expected)
