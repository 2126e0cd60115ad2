"""Runs the accelerators' kernels on a CPU."""

from functools import partial
from unittest import mock

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash


def through_xla(kernel):
    """`kernel`, with XLA's version of the call that it makes to cuDNN."""
    real = jax.nn.dot_product_attention

    def attend(*arrays, implementation, **options):
        assert implementation == "cudnn"
        return real(*arrays, implementation="xla", **options)

    return mock.patch.object(jax.nn, "dot_product_attention", attend)(kernel)


def interpreted(kernel):
    """`kernel`, with splash attention in Pallas's interpreter."""
    make = partial(splash.make_splash_mha_single_device, interpret=True)
    return mock.patch.object(splash, "make_splash_mha_single_device", make)(kernel)
