import pytest
import torch

from parallel import Buckets


def test_every_bucket_has_the_same_tokens():
    buckets = Buckets.up_to(1024, 4096)
    assert [(n, buckets.rows(n)) for n in buckets.lengths] == [(256, 16), (512, 8), (1024, 4)]
    assert [buckets.fit(n) for n in (1, 256, 257, 1024)] == [256, 256, 512, 1024]
    assert Buckets.up_to(6).lengths == (3, 6)
    assert Buckets([4]).pad(torch.tensor([[7, 7]]), -1).tolist() == [[7, 7, -1, -1]]


def test_bad_buckets_are_refused():
    with pytest.raises(ValueError, match="multiple of each row length"):
        Buckets([3, 4])
    with pytest.raises(ValueError, match="positive whole lengths"):
        Buckets([])
    with pytest.raises(ValueError, match="longest bucket"):
        Buckets([4]).fit(5)
