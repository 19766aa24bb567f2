"""CapsuleRRT's parts, each against its definition written out one number at a time."""

import math
from itertools import product

import numpy as np
import pytest
import torch

from keepsight.models.capsulerrt import compression, routing
from keepsight.models.capsulerrt.architecture import CLIP, WIDTH, Architecture
from keepsight.models.capsulerrt.head import Head
from keepsight.models.capsulerrt.pmd import HIDDEN, Pmd
from keepsight.models.capsulerrt.routing import Capsules, ConvCaps
from keepsight.models.capsulerrt.training.losses import shrinkage


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def matrix(pose):
    """Poses are stored column by column."""
    return np.asarray(pose).reshape(4, -1).T


def route_slowly(layer, poses, activations, prior):
    """EM routing at one place, with equations 1 to 4."""
    transforms, cost, allowance = (each.numpy() for each in layer.parameters())
    below, above = map(range, transforms.shape[:2])
    pairs = list(product(below, above))
    votes = {(i, j): (matrix(poses[i]) @ transforms[i, j]).T.ravel() for i, j in pairs}
    chance = dict.fromkeys(pairs, 1 / len(above))
    for _ in range(3):
        means, variances, active = [], [], []
        for j in above:
            shares = [chance[i, j] * activations[i] for i in below]
            means.append(sum(shares[i] * votes[i, j] for i in below) / sum(shares))
            spread = sum(shares[i] * (votes[i, j] - means[j]) ** 2 for i in below) / sum(shares)
            variances.append(spread + routing.LEAST_VARIANCE)
            each_cost = (cost[j] + np.log(np.sqrt(variances[j]))) * sum(shares)
            active.append(sigmoid(allowance[j] - each_cost.mean() * len(above) / len(below)))
        for i in below:
            densities = [
                np.prod(np.exp(-((votes[i, j] - mean) ** 2) / (2 * var)) / np.sqrt(math.tau * var))
                for j, mean, var in zip(above, means, variances, strict=True)
            ]
            for j in above:
                chance[i, j] = active[j] * densities[j] / np.dot(active, densities)
                if prior is not None:
                    cosine = poses[i] @ prior[j] / math.hypot(*poses[i]) / math.hypot(*prior[j])
                    chance[i, j] += chance[i, j] * (1 - cosine)
    return np.array(means), np.array(active)


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("numbers", [16, 8])
def test_routing_follows_its_definition(numbers, guided):
    layer = ConvCaps(12, 3).double().requires_grad_(False)
    layer.cost.normal_()
    layer.allowance.normal_()
    poses, activations = 0.4 * torch.randn(2, 12, numbers, 2, 3).double(), torch.rand(2, 12, 2, 3)
    prior = torch.randn(2, 3, numbers).double()
    found = layer(Capsules(poses, activations.double()), prior if guided else None)
    for row, y, x in product(range(2), range(2), range(3)):
        given = (each[row, ..., y, x].numpy() for each in (poses, activations))
        expected = route_slowly(layer, *given, prior[row].numpy() if guided else None)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours[row, ..., y, x], theirs, atol=2e-3)


def sweep_slowly(weight, bias, cube, axis, step):
    """One LSTM through the cube. Each voxel reads its 3x3 neighbours, and those a plane back."""
    side = len(cube)
    planes = np.swapaxes(cube, 0, axis)
    found = np.zeros((HIDDEN, side, side, side))
    hidden, memory = np.zeros((2, HIDDEN, side, side))
    for depth in range(side)[::step]:
        seen = np.pad([planes[depth], *hidden], ((0, 0), (1, 1), (1, 1)))
        for y, x in product(range(side), repeat=2):
            gates = (weight * seen[:, y : y + 3, x : x + 3]).sum((1, 2, 3)) + bias
            admit, keep, show, news = gates.reshape(4, HIDDEN)
            memory[:, y, x] = sigmoid(keep) * memory[:, y, x] + sigmoid(admit) * np.tanh(news)
            found[:, depth, y, x] = sigmoid(show) * np.tanh(memory[:, y, x])
        hidden = found[:, depth]
    return np.swapaxes(found, 1, axis + 1)


def test_the_pmd_unit_is_the_sum_of_six_sweeps():
    unit, cubes = Pmd().requires_grad_(False), 2 * torch.randn(2, 5, 5, 5)
    weights, biases = (np.split(each.numpy(), 6) for each in unit.gates.parameters())
    for cube, found in zip(cubes, unit(cubes), strict=True):
        sweeps = zip(weights, biases, product(range(3), (1, -1)), strict=True)
        expected = sum(sweep_slowly(w, b, cube.numpy(), *way) for w, b, way in sweeps)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_short_pose_is_the_principal_component_and_what_is_left_of_the_mean():
    stretch = torch.randn(4, 4)
    poses = torch.einsum("rs,btcshw->btcrhw", stretch, torch.randn(2, 3, 4, 4, 2, 2)).flatten(2, 3)
    mixes = compression.row_mixes([Capsules(poses, None)]).numpy()
    columns = np.hstack([matrix(pose) for pose in poses.movedim(2, -1).reshape(-1, 16)])
    principal = np.linalg.svd(columns)[0][:, 0]
    assert abs(mixes[0] @ principal) == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(mixes @ mixes.T, np.eye(2), atol=1e-5)
    np.testing.assert_allclose(mixes.T @ mixes @ np.ones(4), np.ones(4), atol=1e-5)


def test_compression_shortens_every_pose_and_keeps_the_transforms():
    wide, short = Head(Architecture("prior")), Head(Architecture("kdpmc"))
    mixes = torch.linalg.qr(torch.randn(4, 2)).Q.T
    compression.compress(wide, mixes, short)
    given = torch.randn(1, WIDTH, 24, 24), torch.rand(1, 1, 24, 24), 255 * torch.rand(1, *CLIP)
    before, after = wide.primary(*given), short.primary(*given)
    assert after.poses.shape == (1, 32, 8, 24, 24)
    for kind, y, x in product(range(32), (0, 9), (4, 23)):
        expected = mixes.numpy() @ matrix(before.poses[0, kind, :, y, x])
        np.testing.assert_allclose(matrix(after.poses[0, kind, :, y, x]), expected, atol=1e-4)
    assert torch.equal(before.activations, after.activations)
    assert torch.equal(wide.layers[1].transforms, short.layers[1].transforms)

    # Poses that the mixes lose nothing of are decoded as before.
    kept, active = torch.randn(1, 2, 4, 2, 12, 12), torch.rand(1, 2, 12, 12)
    whole = torch.einsum("sr,btcshw->btcrhw", mixes, kept)
    decoded = (
        head.decoder(Capsules(poses.flatten(2, 3), active), given[1])
        for head, poses in ((wide, whole), (short, kept))
    )
    torch.testing.assert_close(*decoded)


def test_misalignment_is_each_types_least_squares_residual():
    short = torch.randn(3, 2, 8, 4, 5)
    wide = torch.cat([short.flip(2), torch.randn_like(short)], 2)
    missed = 0
    for kind in range(2):
        have, want = (each[:, kind].movedim(1, -1).flatten(0, 2).numpy() for each in (short, wide))
        missed += np.linalg.lstsq(have, want)[1].sum()
    found = compression.misalignment(Capsules(short, None), Capsules(wide, None))
    assert found == pytest.approx(missed / wide.square().sum().item(), rel=1e-3)


@pytest.mark.parametrize(("response", "label"), [(0.05, 0), (0.7, 0), (0.3, 1), (-0.2, 0.5)])
def test_the_shrinkage_loss_follows_its_formula(response, label):
    error = abs(response - label)
    expected = math.exp(label) * error**2 / (1 + math.exp(10 * (0.2 - error)))
    assert shrinkage(*torch.tensor([response, label])) == pytest.approx(expected, rel=1e-5)
