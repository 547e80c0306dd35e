import torch
from torch import nn

from hf_cflat.patching import patch_attributes


def test_a_patch_shadows_a_parameter_without_deleting_it():
    layer = nn.Linear(2, 2)
    bias = layer.bias
    with patch_attributes(layer, bias=None):
        assert not layer(torch.zeros(2)).any()
    assert layer.bias is bias and "bias" in layer.state_dict()
