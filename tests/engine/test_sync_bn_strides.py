"""With one sample on a rank, a gradient's first stride may be anything."""

import torch

from robusttrain.distributed.batch_norm_kernels import kernels_for
from robusttrain.distributed.sync_bn import _dense


def test_a_gradient_that_comes_through_a_transpose_is_summed_by_channel():
    images, ones = torch.randn(1, 8, 4, 4), torch.ones(8)
    # As when a transformer takes `features.flatten(2).transpose(1, 2)`.
    gradient = torch.randn(1, 50, 8)[:, 34:].transpose(1, 2).reshape(images.shape)
    reduce = kernels_for(images).batch_norm_backward_reduce
    plain, centred, *_ = reduce(_dense(gradient), images, 0 * ones, ones, ones, True, True, True)
    torch.testing.assert_close(plain, gradient.sum((0, 2, 3)))
    torch.testing.assert_close(centred, (gradient * images).sum((0, 2, 3)))
