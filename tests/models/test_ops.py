import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from keepsight.models.common import online_filter, ops
from keepsight.models.tact import baseline

seeds = st.integers(0, 2**31)


def random_boxes(generator, count, width, height, largest):
    corner = torch.rand(2, count, 2, generator=generator) * torch.tensor([width, height])
    size = torch.rand(2, count, 2, generator=generator) ** 2 * largest
    return torch.cat([corner, torch.minimum(corner + size, torch.tensor([width, height]))], 2)


@given(seeds, st.sampled_from([3, 5, 9]), st.sampled_from([8, 16]))
def test_roi_align_equals_torchvisions(seed, size, stride):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(2, 3, 25, 42, generator=generator)
    boxes = random_boxes(generator, 6, 42 * stride, 25 * stride, 42 * stride) - 20
    torch.testing.assert_close(
        ops.roi_align(features, boxes, size, stride),
        baseline.roi_align(features, boxes, size, stride),
        atol=1e-4,
        rtol=0,
    )


@given(seeds, st.sampled_from([0.1, 0.5, 0.9]), st.integers(1, 40))
def test_suppression_equals_torchvisions_and_repeats_the_last_survivor(seed, threshold, keep):
    generator = torch.Generator().manual_seed(seed)
    boxes = random_boxes(generator, 30, 20, 20, 60)
    scores = torch.rand(2, 30, generator=generator)
    expected = baseline.suppress(boxes, scores, threshold, keep)
    assert torch.equal(ops.suppress(boxes, scores, threshold, keep), expected)


def test_an_empty_box_is_chosen_only_once():
    boxes = torch.tensor([[[5.0, 5, 5, 5], [0, 0, 4, 4]]])
    assert ops.suppress(boxes, torch.tensor([[0.9, 0.1]]), 0.5, 2).tolist() == [[0, 1]]


def test_correlation_uses_each_rows_own_kernel():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(2, 3, 6, 7, generator=generator)
    kernels = torch.randn(2, 3, 3, 3, generator=generator)
    at_cell = (features[..., 1:4, 2:5] * kernels).sum((2, 3))
    torch.testing.assert_close(ops.correlate(features, kernels)[..., 2, 3], at_cell)


@pytest.mark.parametrize("seed", range(3))
def test_the_online_filter_learns_each_rows_target_and_finds_it_elsewhere(seed):
    generator = torch.Generator().manual_seed(seed)
    maps = torch.randn(2, 4, 32, 14, 14, generator=generator)
    cells = torch.randint(2, 12, (2, 4, 2), generator=generator)
    for row, look in enumerate(torch.randn(2, 32, 3, 3, generator=generator)):
        for sample, (x, y) in zip(maps[row], cells[row], strict=True):
            sample[:, y - 1 : y + 2, x - 1 : x + 2] = look
    packed = online_filter.pack(maps.flatten(0, 1)).reshape(maps.shape)
    kernel = online_filter.fit(
        torch.zeros(2, 25, 32), packed[:, :3], cells[:, :3].float(), torch.full((2, 3), 1 / 3)
    )
    peaks = online_filter.respond(kernel, packed[:, 3:]).flatten(1).argmax(1)
    assert torch.equal(peaks, cells[:, 3, 1] * 14 + cells[:, 3, 0])
