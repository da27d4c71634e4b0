"""The recurrences' kernels beside a loop over tokens in float64, for tests and for `benchmarks/mixer_tiles.py`."""

import torch
import torch.nn.functional as F

RESULTS = "final", "y", "d_initial", "dk", "dv", "d_log_decay", "d_beta", "dq"


def forward(starts, state, k, v, log_decay, beta, q):
    """As the kernels' `forward`."""
    share, ys = v.shape[2] // k.shape[2], []
    for t in range(v.shape[1]):
        state = state * (log_decay[:, t].exp() * ~starts[:, t, None])[..., None, None]
        key = k[:, t].repeat_interleave(share, 1)[:, :, None]
        written = v[:, t] if beta is None else beta[:, t, :, None] * (v[:, t] - (state * key).sum(-1))
        state = state + written[..., None] * key
        if q is not None:
            ys.append((state * q[:, t].repeat_interleave(share, 1)[:, :, None]).sum(-1))
    return state.contiguous(), torch.stack(ys, 1) if ys else None


def backward(starts, *tensors):
    """As the kernels' `backward`."""
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [x if x is None else x.detach().clone().requires_grad_() for x in tensors[:6]]
        outputs = forward(starts.clone(), *inputs)
        sum((y * dy.clone()).sum() for y, dy in zip(outputs, tensors[6:], strict=True) if y is not None).backward()
    return [x if x is None else x.grad.contiguous() for x in inputs]


def problem(starts, sizes, dtype, erases=True, reads=True, rate=0.05):
    """The arguments of `backward`, for sizes (key heads, heads, keys, values). Keys overlap, as trained ones do."""
    (rows, length), (key_heads, heads, keys, values) = starts.shape, sizes

    def randn(*shape):
        """A small problem has the same numbers on any device."""
        return torch.randn(rows, *shape, device="cpu" if length < 1000 else starts.device).to(starts.device)

    q, k = (F.normalize(randn(length, key_heads, keys) + 0.7, dim=-1).to(dtype) for _ in range(2))
    v, dy = (randn(length, heads, values).to(dtype) for _ in range(2))
    initial, d_final = (randn(heads, values, keys) for _ in range(2))
    log_decay, beta = -rate * randn(length, heads).abs(), (2 * randn(length, heads)).sigmoid()
    q, dy = (q, dy) if reads else (None, None)
    return [starts, initial, k, v, log_decay, beta if erases else None, q, d_final, dy]


def results(kernels, arguments):
    found = *kernels.forward(*arguments[:7]), *kernels.backward(*arguments)
    return {name: x for name, x in zip(RESULTS, found, strict=True) if x is not None}


def exact(arguments):
    """A few tokens at a time, since autograd keeps several states for each."""
    starts, state, *per_token, d_state, dy = (
        x if x is None or x.dtype == torch.bool else x.double() for x in arguments
    )
    pieces, ys, gradients = [], [], []
    for first in range(0, starts.shape[1], 16):
        own, *inputs, d = (x if x is None else x[:, first : first + 16] for x in (starts, *per_token, dy))
        pieces.append((own, state, *inputs, d))
        state, y = forward(own, state, *inputs)
        ys.append(y)
    for *inputs, d in reversed(pieces):
        d_state, *each = backward(*inputs, d_state, d)
        gradients.insert(0, each)
    y, *rest = (None if xs[0] is None else torch.cat(xs, 1) for xs in (ys, *zip(*gradients, strict=True)))
    return {name: x for name, x in zip(RESULTS, (state, y, d_state, *rest), strict=True) if x is not None}


def errors(got, wanted):
    """Relative to each result's norm. NaN counts as infinite."""
    each = {name: (got[name] - x).norm() / x.norm().clamp(min=1e-30) for name, x in wanted.items()}
    return {name: float(error.nan_to_num(torch.inf)) for name, error in each.items()}
