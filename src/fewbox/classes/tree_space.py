"""WordTree: one logit for each node of a tree, and one softmax for each set of siblings.

C is the number of nodes, K of classes, and D of levels. A class may be an inner node.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fewbox.classes.nodes import ROOT, Tree, other
from fewbox.classes.space import ClassSpace
from fewbox.core.batches import BoxBatch
from fewbox.core.geometry import iou

SURE = 0.5  # the probability from which a kind is named instead of what it is a kind of
LARGEST_LOG = -1e-6  # of a probability whose logit is taken


class TreeSpace(ClassSpace):
    groups: Tensor  # (C,) which set of siblings each node is in
    jumps: Tensor  # (log D, C + 1) each node's ancestor 1, 2, 4... levels up; C is the root
    shown: Tensor  # (C,) the node itself, or for an `other` leaf its parent
    nodes: Tensor  # (K,) of the classes
    depths: Tensor  # (K,) of those nodes, from 0
    paths: Tensor  # (K, D) from the top to the node that each label teaches, padded with -1
    first_siblings: Tensor  # (K, D) of the nodes on those paths
    sibling_counts: Tensor  # (K, D); 1 for padding

    def __init__(self, names: Sequence[str], description: dict[str, Any]) -> None:
        super().__init__(names)
        tree = Tree(**description)
        if not tree.is_in_order() or min(tree.children, default=0) != ROOT:
            raise TypeError("not a tree with parents first and siblings adjacent")
        self.tree, self.logit_names = description, tuple(tree.names)
        parents = torch.tensor(tree.parents)
        _, groups, sizes = parents.unique_consecutive(return_inverse=True, return_counts=True)
        self.group_sizes: list[int] = sizes.tolist()

        jumps = [F.pad(parents, (0, 1), value=ROOT) % (self.size + 1)]
        while (farther := jumps[-1][jumps[-1]]).min() < self.size:
            jumps.append(farther)
        nodes = [tree.nodes[name] for name in names]
        leaves = {tree.nodes[other(name)]: tree.nodes[name] for name in names if other(name) in tree.nodes}
        taught = [tree.nodes.get(other(name), tree.nodes[name]) for name in names]
        lists = [list(tree.upwards(node))[::-1] for node in taught]
        levels = max(map(len, lists))
        paths = torch.tensor([path + [-1] * (levels - len(path)) for path in lists])
        tables = {
            "groups": groups,
            "jumps": torch.stack(jumps),
            "shown": torch.tensor([leaves.get(node, node) for node in range(self.size)]),
            "nodes": torch.tensor(nodes),
            "depths": torch.tensor([len(list(tree.upwards(node))) - 1 for node in nodes]),
            "paths": paths,
            "first_siblings": (sizes.cumsum(0) - sizes)[groups[paths]].where(paths >= 0, 0),
            "sibling_counts": sizes[groups[paths]].where(paths >= 0, 1),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)
        self.widest = int(self.sibling_counts.max())

    def conditional(self, logits: Tensor) -> Tensor:
        """(..., C) ln P(node | its parent)."""
        shifted = logits.float() - self.best_sibling(logits.detach().float())
        groups = self.groups.expand_as(shifted)
        totals = torch.zeros_like(shifted).scatter_add(-1, groups, shifted.exp())
        return shifted - totals.gather(-1, groups).log()

    def best_sibling(self, values: Tensor) -> Tensor:
        """(..., C) the largest value in each node's group."""
        groups = self.groups.expand_as(values)
        return torch.full_like(values, -1e30).scatter_reduce(-1, groups, values, "amax").gather(-1, groups)

    def along_paths(self, values: Tensor) -> Tensor:
        """(..., C) each node's value plus those of its ancestors. Each pass doubles the levels summed."""
        sums = F.pad(values, (0, 1))
        for jump in self.jumps:
            sums = sums + sums.gather(-1, jump.expand_as(sums))
        return sums[..., :-1]

    def absolute(self, logits: Tensor) -> Tensor:
        """(..., C) ln P(node | there is an object): the product of the conditionals on its path."""
        return self.along_paths(self.conditional(logits))

    def log_probabilities(self, logits: Tensor) -> Tensor:
        return self.absolute(logits).index_select(-1, self.nodes)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The sum over the groups on a label's path. No other logit is read, so none gets a gradient."""
        first, counts = self.first_siblings[labels], self.sibling_counts[labels]  # (..., D)
        places = torch.arange(self.widest, device=labels.device)
        siblings = (first[..., None] + places).clamp(max=self.size - 1)
        values = logits.gather(-1, siblings.flatten(-2)).view_as(siblings).float()
        conditional = values.masked_fill(places >= counts[..., None], -torch.inf).log_softmax(-1)
        own = self.paths[labels].clamp(min=0) - first
        return -conditional.gather(-1, own[..., None]).sum((-2, -1))

    def object_logit(self, logits: Tensor) -> Tensor:
        return logits[..., : self.group_sizes[0]].logsumexp(-1)

    def presence_logits(self, logits: Tensor) -> Tensor:
        log_object = F.logsigmoid(self.object_logit(logits.float()))
        log_presence = (log_object[..., None] + self.log_probabilities(logits)).clamp(max=LARGEST_LOG)
        return log_presence - (-log_presence.expm1()).log()

    def implications(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A terrier is a dog; a dog may be a terrier."""
        paths, labelled = self.paths[labels], labels[..., None] >= 0
        certain = paths[..., self.depths] == self.nodes
        end, depth = paths.max(-1)
        return certain & labelled, (certain | (self.paths.T[depth] == end[..., None])) & labelled

    def unrelated(self, chosen: Tensor) -> Tensor:
        """Those neither under nor above a chosen one."""
        blank = torch.zeros(len(chosen), self.size + 1, device=chosen.device)  # the last is for padding
        paths, chosen = self.paths % (self.size + 1), chosen.float()
        under = blank.index_add(1, self.nodes, chosen)[:, paths].any(-1)
        passed = blank.index_add(1, paths.flatten(), chosen.repeat_interleave(paths.shape[1], 1))
        return ~under & (passed[:, self.nodes] == 0)

    def descend(self, logits: Tensor, threshold: float = SURE) -> Tensor:
        """(...) nodes: from the best at the top, follow the best child while it is over the threshold."""
        conditional = self.conditional(logits)
        detours = self.along_paths((conditional < self.best_sibling(conditional)).float())
        sure = (self.along_paths(conditional).exp() > threshold) | (self.groups == 0)
        order = torch.arange(self.size, device=logits.device)  # a child comes after its parent
        return self.shown[(order * (sure & (detours == 0))).amax(-1)]


def class_space(names: Sequence[str], tree: dict[str, Any] | None) -> ClassSpace:
    return ClassSpace(names) if tree is None else TreeSpace(names, tree)


def one_name_each(found: BoxBatch, classes: ClassSpace, overlap: float) -> BoxBatch:
    """Of boxes that name one object as a dog and as a terrier, keep one.

    It is the terrier if that has over half of the dog's score, and else the dog.
    """
    if classes.tree is None:
        return found
    labels, scores = found.labels, found.scores
    columns = labels.clamp(min=0)[:, None].expand(-1, labels.shape[1], -1)
    # [image, i, j]: box i is a kind of box j, in the same place.
    kind = classes.implications(labels)[0].gather(2, columns) & (labels[:, :, None] != labels[:, None])
    kind &= found.present[:, None] & (iou(found.boxes[:, :, None], found.boxes[:, None]) > overlap)
    stands = ~(kind & (scores[:, :, None] > SURE * scores[:, None])).any(1)
    return found.where(stands & ~(kind & stands[:, None]).any(2))
