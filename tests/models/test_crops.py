"""Photos and maps are cut alike."""

import torch

from pyops.models.common import crops


def test_a_crop_of_a_map_lies_on_the_crop_of_its_photo():
    values, box = torch.arange(48.0).view(6, 8) + 1, torch.tensor([-2.0, 1, 2, 5])
    cut = crops.cut_map(values, box, 4, 0)
    assert cut[0].tolist() == [0, 0, 9, 10]
    assert torch.equal(crops.cut_photo(values[None], box[None], 4)[0, 0, :, 2:], cut[:, 2:])
