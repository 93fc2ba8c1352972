import math

import pytest
import torch

from fewbox.classes.tree import Tree, fitted
from fewbox.classes.tree_files import read_tree
from fewbox.classes.tree_space import class_space, one_name_each
from fewbox.core.batches import BoxBatch

TREE = Tree(["animal", "car", "dog", "cat", "terrier", "poodle"], [-1, -1, 0, 0, 2, 2], [""] * 6)
CLASSES = ["terrier", "dog", "car", "poodle", "cat"]
TERRIER, DOG, CAR, POODLE, CAT = range(5)
LOGITS = torch.tensor([0.9, 0.1, 0.8, 0.2, 0.6, 0.4]).log() + torch.tensor([0, 0, 50, 50, -200, -200])


@pytest.fixture
def space():
    return class_space(CLASSES, TREE.to_json())


def test_a_probability_is_the_product_along_its_path(space):
    assert space.log_probabilities(LOGITS).exp().tolist() == pytest.approx(
        [0.432, 0.72, 0.1, 0.288, 0.18], 1e-4
    )


def test_presence_is_objectness_times_that(space):
    logits = LOGITS + torch.tensor([1, 1, 0, 0, 0, 0]) * math.log(3)
    assert space.object_logit(logits).sigmoid() == pytest.approx(0.75)
    assert space.presence_logits(logits).sigmoid()[DOG] == pytest.approx(0.75 * 0.72, 1e-4)


@pytest.mark.parametrize("scale", [-1e4, 1e4])
def test_presence_stays_finite_when_sure(space, scale):
    logits = (scale * torch.tensor([1.0, -1, 1, -1, 1, -1])).bfloat16().requires_grad_()
    presence = space.presence_logits(logits)
    presence.sum().backward()
    assert presence.isfinite().all() and logits.grad.isfinite().all()


def test_a_label_on_an_inner_node_teaches_nothing_below_it(space):
    logits = LOGITS.clone().requires_grad_()
    loss = space.cross_entropy(logits, torch.tensor(DOG))
    loss.backward()
    assert loss.item() == pytest.approx(-math.log(0.72), 1e-4)
    assert logits.grad.tolist() == pytest.approx([-0.1, 0.1, -0.2, 0.2, 0, 0], abs=1e-5)


def test_a_terrier_is_a_dog_and_a_dog_may_be_a_terrier(space):
    certain, possible = space.implications(torch.tensor([[TERRIER, DOG, CAR, -1]]))
    assert certain[0].int().tolist() == [[1, 1, 0, 0, 0], [0, 1, 0, 0, 0], [0, 0, 1, 0, 0], [0] * 5]
    assert possible[0].int().tolist() == [[1, 1, 0, 0, 0], [1, 1, 0, 1, 0], [0, 0, 1, 0, 0], [0] * 5]


def test_an_only_kind_is_learnt_against_the_rest_of_its_class():
    space = class_space(["dog", "terrier"], fitted(TREE, ["dog", "terrier"], "tree").to_json())
    logits = torch.tensor([1, 0.25, 0.75]).log()
    assert space.log_probabilities(logits).exp().tolist() == pytest.approx([1, 0.25])
    assert space.cross_entropy(logits, torch.tensor(0)) == pytest.approx(-math.log(0.75))
    assert space.implications(torch.tensor(0))[1].tolist() == [True, False]
    assert space.logit_names[space.descend(logits)] == "dog"


@pytest.mark.parametrize(
    ("threshold", "name"), [(0, "terrier"), (0.5, "dog"), (0.8, "animal"), (1, "animal")]
)
def test_descent_stops_at_the_last_sure_node(space, threshold, name):
    assert space.logit_names[space.descend(LOGITS, threshold)] == name


def test_descent_follows_the_best_child_and_not_the_best_leaf(space):
    logits = torch.tensor([0.6, 0.4, 0.55, 0.45, 0.51, 0.49]).log()  # car has 0.4, and terrier 0.17
    assert space.logit_names[space.descend(logits, 0.1)] == "terrier"


@pytest.mark.parametrize(("terrier", "kept"), [(0.7, [-1, TERRIER, CAT, DOG]), (0.4, [DOG, -1, CAT, DOG])])
def test_one_object_gets_one_of_its_related_names(space, terrier, kept):
    boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 10, 10], [20, 20, 30, 30]]])
    found = BoxBatch.of(boxes, torch.tensor([[DOG, TERRIER, CAT, DOG]]))
    found.scores[:] = torch.tensor([0.9, terrier, 0.1, 0.5])
    assert one_name_each(found, space, 0.5).labels[0].tolist() == kept


def test_the_released_tree_agrees_with_a_slow_reference(real_data):
    tree = read_tree(real_data / "darknet/9k.tree")
    space = class_space(tree.names, tree.to_json())
    assert (space.size, len(space.group_sizes)) == (9418, 1846)

    torch.manual_seed(0)
    logits, labels = (3 * torch.randn(16, 9418)).requires_grad_(), torch.randint(9418, (16,))
    conditional = space.conditional(logits).exp()
    sums = torch.stack([conditional[:, group].sum(1) for group in tree.children.values()])
    torch.testing.assert_close(sums, torch.ones_like(sums))

    def slow(row, label):
        steps = [(node, tree.children[tree.parents[node]]) for node in tree.upwards(label)]
        return sum(row[siblings].logsumexp(0) - row[node] for node, siblings in steps)

    expected = torch.stack([slow(row, label) for row, label in zip(logits, labels.tolist(), strict=True)])
    losses = space.cross_entropy(logits, labels)
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(-space.log_probabilities(logits)[range(16), labels], expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), logits) for each in (losses, expected)))
