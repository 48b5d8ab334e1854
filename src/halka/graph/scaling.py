"""Where a channel can be scaled for free: up in the convolutions that write it, down in its readers."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn
from torch.fx import Graph, Node

from halka.graph.rules import commutes_with_gain, operands


@dataclass(frozen=True)
class Stream:
    """Tensors that have to share a gain for each channel."""

    addresses: list[str]
    writers: list[str]
    readers: list[str]


def scalable_streams(graph: Graph, convs: Mapping[str, nn.Module]) -> list[Stream]:
    """The streams that only the given convolutions write and read."""

    def is_conv(node: Node) -> bool:
        conv = convs.get(str(node.target)) if node.op == "call_module" else None
        return conv is not None and node.meta["rank"] == conv.get_parameter("weight").ndim

    streams, seen = [], set()
    for start in filter(is_conv, graph.nodes):
        if start in seen:
            continue
        members = [start]
        for node in members:  # grows as it goes
            inputs = operands(node) if commutes_with_gain(node) else []
            members += [n for n in (*inputs, *filter(commutes_with_gain, node.users)) if n not in members]
        seen.update(members)
        writers = [node for node in members if not commutes_with_gain(node)]
        readers = [user for node in members for user in node.users if not commutes_with_gain(user)]
        if readers and all(map(is_conv, writers + readers)):
            names = [list(dict.fromkeys(str(node.target) for node in nodes)) for nodes in (writers, readers)]
            if len({convs[name].out_channels for name in names[0]}) == 1:
                streams.append(Stream([node.meta["address"] for node in members], *names))
    return streams
