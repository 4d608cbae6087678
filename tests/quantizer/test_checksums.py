"""Our CRC-32 arithmetic, against zlib."""

import zlib

import pytest
import torch

from quantizer.execution.gpu_crc import checksum
from tests.support.kernels import DEVICE


@pytest.mark.parametrize("words", [1, 1023, 1024, 1025, 5000, pytest.param(2**20 + 7, marks=pytest.mark.gpu)])
def test_the_gpus_checksum_is_zlibs(words):
    data = torch.randint(256, (words, 8), dtype=torch.uint8)
    assert int(checksum(data.to(DEVICE)[:, :4])) % 2**32 == zlib.crc32(data[:, :4].contiguous().numpy())
