"""Per-example norms, dropout and the private step on a GPU, against a CPU."""

import pytest
import torch
from torch.testing import assert_close

import parallel
import zoo
from tests.zoo.small import norms_row_by_row, small_model
from tests.zoo.test_private_step import END, known, private

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("experts", [0, 4])
def test_norms_in_bfloat16_with_enough_tokens_for_the_fused_products(experts):
    shape = {"layers": 1, "mlp_dim": 256, "tie_embeddings": True} | (
        {"experts": 4, "active_experts": 2} if experts else {}
    )
    model = zoo.Model(zoo.preset("tiny", **shape))
    params, batch = model.init(), zoo.Batch.from_tokens(torch.randint(257, (32, 256)))
    there = {name: x.cuda() for name, x in params.items()}
    got = parallel.jit(zoo.per_example_norms)(model.with_options(precision="bfloat16"), there, batch.to("cuda"))
    assert_close(got[-3:].cpu(), norms_row_by_row(model, params, batch.rows(slice(-3, None))), rtol=0.02, atol=0)


def test_private_steps_with_dropout_are_those_of_a_cpu():
    model, params = small_model(layers=1, vocab_size=END + 1, head_dim=16)
    found = []
    for device in "cpu", "cuda":
        options = {"optimizer": zoo.optim.sgd(0.01), "compile": device == "cuda", "donate": True, "dropout": 0.1}
        step = private(model.with_options(precision="float32"), batch_size=5, **options)
        state = step.init({name: x.to(device, torch.float32) for name, x in params.items()})
        found.append(zoo.train(step, known(state), None, steps=6).params)
    assert_close(*found, check_device=False, rtol=1e-3, atol=1e-4)
