"""PyTorch Geometric subsets a SparseBatch of features as it does a tensor."""

import warnings

import pytest
import torch
from support import assert_equal, batch_of, densified

import sparse_linear as sl

if not hasattr(torch.jit, "script"):
    pytest.skip("PyTorch Geometric cannot be imported without it", allow_module_level=True)

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # it calls torch.jit.script
    from torch_geometric.data import Batch, Data, HeteroData
    from torch_geometric.loader.utils import filter_data

EDGES = torch.tensor([[0, 1, 2], [1, 2, 0]])  # the last node has none


@pytest.fixture
def graphs():
    x, of_edges = batch_of([2, 0, 3, 1], 9), batch_of([1, 2, 1], 5)
    return Data(x, EDGES, of_edges), Data(densified(x), EDGES, densified(of_edges))


@pytest.mark.parametrize(
    "subset",
    [
        lambda graph: graph.subgraph(torch.tensor([2, 1, 3])),
        lambda graph: graph.subgraph(torch.tensor([True, False, True, False])),
        lambda graph: graph.edge_subgraph(torch.tensor([2, 0])),
        lambda graph: filter_data(graph, torch.tensor([3, 1]), *EDGES[:, :1], torch.tensor([2])),
        lambda graph: graph.clone().to("cpu"),
    ],
)
def test_subsets(graphs, subset):
    got, want = map(subset, graphs)
    assert type(got.x) is sl.SparseBatch
    assert (got.num_nodes, got.num_features) == (want.num_nodes, want.num_features)
    assert_equal(densified(got.x), want.x)
    assert_equal(densified(got.edge_attr), want.edge_attr)


def test_a_graph_with_several_kinds_of_node(graphs):
    graph = HeteroData({"user": {"x": graphs[0].x}})
    got = graph.subgraph({"user": torch.tensor([3, 0])})
    assert_equal(densified(got["user"].x), graphs[1].x[[3, 0]])


def test_batched_graphs_give_a_list_to_join(graphs):
    got, want = (Batch.from_data_list([graph, graph]) for graph in graphs)
    assert_equal(densified(sl.cat(got.x)), want.x)
    assert_equal(got.edge_index, want.edge_index)


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_graph_convolution_takes_a_batch(is_ours):
    from torch_geometric.nn import GCNConv

    x, edges, conv = (
        sl.multi_hot([[1, 4], [], [2]], 5),
        torch.tensor([[0, 1], [1, 2]]),
        GCNConv(5, 2),
    )
    want = conv(x.to_dense(), edges)
    if is_ours:
        conv.lin = sl.SparseLinear.from_embedding(conv.lin.weight.T)
    torch.testing.assert_close(conv(x, edges), want)
