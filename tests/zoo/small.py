"""A small model and batch that the tests of the zoo share."""

import torch
from torch import nn

import parallel
import zoo
from zoo._generation.sampling import Sampling
from zoo._generation.session import Session


def small_model(**changes):
    shape = {"dim": 16, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": 4, "mlp_dim": 24, "vocab_size": 31}
    model = zoo.Model(zoo.preset("tiny", **shape | {"init_std": 0.3} | changes))
    return model, model.init(dtype=torch.float64)


def packed_batch(*rows, seed=0):
    """Each row is a list of document lengths; a negative one is padding."""
    segments = torch.tensor([[i if n > 0 else -1 for i, n in enumerate(row) for _ in range(abs(n))] for row in rows])
    tokens = torch.randint(31, segments.shape, generator=torch.Generator().manual_seed(seed))
    return zoo.Batch.from_tokens(tokens, segments)


def raw_gradient(model, params, batch, mesh=None, shard=False, freeze=(), **options):
    """The gradient that a train step applied, and its metrics. Adam would hide a wrong factor."""
    optimizer = zoo.optim.sgd(1.0)
    state = zoo.TrainState.create(params, optimizer, mesh=mesh if shard else None, freeze=freeze)
    state, metrics = zoo.train_step(model, optimizer, mesh, **{"compile": "trace"} | options)(state, batch)
    return {name: params[name] - x for name, x in parallel.gather(state.params).items()}, metrics


def watch_logits(monkeypatch):
    """A list that gets the logits [rows, vocab] of each step of generation."""
    seen, choose = [], Sampling.choose
    monkeypatch.setattr(Sampling, "choose", lambda self, x, *rest: seen.append(x.clone()) or choose(self, x, *rest))
    return seen


def decoded(model, params, tokens, prompt, compile=False):
    """The logits after each of tokens [B, T] from the prompt's last on, and the session."""
    session = Session(model, params, compile)
    session.allocate(len(tokens), 128)
    session.begin(Sampling(), False, 0)
    session.read(dict(enumerate(tokens[:, :prompt].tolist())))
    logits = [session.logits.clone()]
    for column in tokens.T[prompt:]:
        session.tokens.copy_(column)
        session.advance()
        logits.append(session.logits.clone())
    return torch.stack(logits, 1), session


def norms_row_by_row(model, params, batch, names=None):
    rows = (torch.func.grad(zoo.loss, 1)(model, params, batch.rows(n)) for n in range(len(batch.tokens)))
    return torch.stack([torch.cat([row[name].flatten() for name in names or params]).norm() for row in rows])


class Mixer(nn.Module):
    """A user's architecture, with torch's own layers, which returns plain logits."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(31, 8), nn.Linear(8, 24), nn.Linear(8, 31)

    def forward(self, tokens, context):
        x = self.embed(tokens)
        x = x + context.shift(x).tanh() + context.positions[..., None] / 10
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).unbind(-3)
        return self.head(x + context.attend(q, k, v).flatten(-2))
