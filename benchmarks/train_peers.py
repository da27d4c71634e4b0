"""The train step of other libraries, for `train_step.py`: the same model, casts, clipping and AdamW.

Each takes (config, device) and gives `run(batch, case)`, which takes one step and returns the loss, without waiting.
"""

import functools
import json
import math

import torch

LR, RANK = 1e-4, 16


def _shape(config):
    """The config's own family. If it names none, Llama, or Qwen3 if queries and keys have norms."""
    from transformers import AutoConfig

    from zoo._pretrained.config_file import write_config

    if config.family != "llama":
        keys = json.loads(write_config(config, torch.float32, None)["config.json"])
        return AutoConfig.for_model(**keys | {"use_cache": False})
    return AutoConfig.for_model(
        "qwen3" if config.qk_norm else "llama",
        vocab_size=config.vocab_size,
        hidden_size=config.dim,
        intermediate_size=config.mlp_dim,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_dim,
        max_position_embeddings=1 << 20,
        tie_word_embeddings=config.tie_embeddings,
        use_cache=False,
    )


def _grouped_products_in_bfloat16():
    """transformers takes them in the weights' dtype, even under autocast, and float32 would be far slower."""
    from transformers.integrations import moe

    product = moe._grouped_mm
    moe._grouped_mm = lambda x, weight, offs: product(x.bfloat16(), weight.bfloat16(), offs)


def _delta_rule_of_fla():
    """Compiled with torch 2.11, transformers thinks that it is being exported, and takes its slow form with no word."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from transformers.models.qwen3_5 import modeling_qwen3_5

    def delta_rule(q, k, v, g, beta, **_):
        return chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)

    modeling_qwen3_5.torch_chunk_gated_delta_rule = delta_rule


def _convolution_of_fla():
    """It stands in for the package causal-conv1d, which must be built for each version of torch."""
    from fla.modules.causal_conv1d import causal_conv1d
    from transformers.models.qwen3_5 import modeling_qwen3_5

    @torch.compiler.disable
    def convolved(x, weight, bias=None, activation=None, **_):
        return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT

    modeling_qwen3_5.causal_conv1d_fn = convolved


def _model(config, device, compiled, lora=False):
    from transformers import AutoModelForCausalLM

    if device == "cuda" and config.mixers != ("attention",):
        _delta_rule_of_fla()
    if config.experts:
        _grouped_products_in_bfloat16()
    options = {"experts_implementation": "grouped_mm"} if config.experts else {}
    with torch.device(device):
        dtype = torch.bfloat16 if lora else torch.float32
        model = AutoModelForCausalLM.from_config(_shape(config), dtype=dtype, **options).train()
    if lora:
        import peft

        peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    for block in model.model.layers if compiled else ():
        block.compile(dynamic=False)
    return model


def _training(model, device, loss_of):
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=LR, fused=True)

    def run(batch, case):
        if case.peers_recompute != model.is_gradient_checkpointing:
            (model.gradient_checkpointing_enable if case.peers_recompute else model.gradient_checkpointing_disable)()
        for n, block in enumerate(reversed(model.model.layers)):
            block.gradient_checkpointing = case.peers_recompute and n >= case.peers_keep
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
            loss = loss_of(batch, case)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return run


def transformers(config, device, compiled, liger=False):
    """With Liger, its loss head; and its other kernels unless the blocks are compiled, which is faster."""
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(**dict.fromkeys(("rope", "rms_norm", "swiglu"), not compiled))
    model = _model(config, device, compiled)
    if compiled and not liger:
        model.loss_function = torch.compile(model.loss_function, dynamic=False)

    def loss_of(batch, case):
        # FlexAttention has no backward pass on a CPU.
        model.config._attn_implementation = "flex_attention" if case.packed and device == "cuda" else "sdpa"
        positions = batch.positions if case.packed else None  # it finds the documents where positions restart
        return model(batch.tokens, position_ids=positions, labels=batch.tokens, shift_labels=batch.targets).loss

    return _training(model, device, loss_of)


def _plain_head(weight, hidden, targets):
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets)


def compiled_head(weight, hidden, targets):
    return torch.compile(_plain_head, dynamic=False)(weight, hidden, targets)


def liger_head(weight, hidden, targets, chunk=None):
    """Liger's own chunks have 256 to 1,024 tokens here. A larger `chunk` is faster, and takes more memory."""
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    budget = 1 if chunk is None else math.ceil(chunk * len(weight) / hidden.numel())
    return liger_fused_linear_cross_entropy(hidden, weight, targets, chunk_mem_const=budget)


def sdpa(config, device, head):
    """As `flash`, with torch's own attention. It takes dense rows only."""
    model = _model(config, device, compiled=True)

    def loss_of(batch, case):
        hidden = model.model(batch.tokens).last_hidden_state
        return head(model.lm_head.weight.bfloat16(), hidden.flatten(0, 1).bfloat16(), batch.targets.flatten())

    return _training(model, device, loss_of)


def flash(config, device, head, fla_conv=False, lora=False):
    """transformers with compiled blocks and FlashAttention-4. `head(weight, hidden, targets)` gives the loss."""
    import train_flash
    from transformers import AttentionInterface

    if fla_conv:
        _convolution_of_fla()
    AttentionInterface.register("fa4", train_flash.attention)
    model, known = _model(config, device, compiled=True, lora=lora), {}
    model.config._attn_implementation = "fa4"

    def loss_of(batch, case):
        if case not in known:  # found once, since a data loader knows them
            bounds = torch.nn.functional.pad((batch.positions[0] == 0).nonzero()[:, 0], (0, 1), value=case.length)
            known[case] = {"bounds": bounds.int() if case.packed else None, "longest": int(bounds.diff().max())}
        hidden = model.model(batch.tokens, position_ids=batch.positions[:1], **known[case]).last_hidden_state
        return head(model.lm_head.weight.bfloat16(), hidden.flatten(0, 1).bfloat16(), batch.targets.flatten())

    return _training(model, device, loss_of)


def jax(config, device):
    """Plain JAX with cuDNN's attention and optax. It takes dense rows only."""
    import jax
    import jax.numpy as jnp
    import optax

    half, size = jnp.bfloat16, config.head_dim
    bounds = config.heads, config.heads + config.kv_heads

    def normed(x, gain):
        return (x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_eps) * gain).astype(half)

    def turned(x):
        angles = jnp.outer(jnp.arange(x.shape[1]), config.rope.theta ** (-2 * jnp.arange(size // 2) / size))[:, None]
        re, im, cos, sin = x[..., : size // 2], x[..., size // 2 :], jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([re * cos - im * sin, re * sin + im * cos], -1).astype(half)

    def block(x, w):
        heads = (normed(x, w["gain1"]) @ w["qkv"].astype(half)).reshape(*x.shape[:2], -1, size)
        q, k, v = jnp.split(heads, bounds, 2)
        kernel = "cudnn" if device == "cuda" else "xla"
        mixed = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True, implementation=kernel)
        x += mixed.reshape(*x.shape[:2], -1) @ w["out"].astype(half)
        gate, up = (normed(x, w["gain2"]) @ w[name].astype(half) for name in ("gate", "up"))
        return x + (jax.nn.silu(gate) * up) @ w["down"].astype(half)

    def objective(params, tokens, targets):
        x = functools.reduce(block, params["blocks"], params["embed"][tokens])
        logits = (normed(x, params["gain"]) @ params["embed"].astype(half).T).astype(jnp.float32)
        each = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
        return each.mean(where=targets >= 0)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, tokens, targets):
        loss, grads = jax.value_and_grad(objective)(state[0], tokens, targets)
        updates, moments = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    dim, keys = config.dim, iter(jax.random.split(jax.random.key(0), 1 + 5 * config.layers))
    shapes = {
        "qkv": (dim, (config.heads + 2 * config.kv_heads) * size),
        "out": (config.heads * size, dim),
        "gate": (dim, config.mlp_dim),
        "up": (dim, config.mlp_dim),
        "down": (config.mlp_dim, dim),
    }

    def drawn(shape):
        return jax.random.normal(next(keys), shape) * config.init_std

    blocks = [
        {name: drawn(shape) for name, shape in shapes.items()} | {"gain1": jnp.ones(dim), "gain2": jnp.ones(dim)}
        for _ in range(config.layers)
    ]
    params = {"embed": drawn((config.vocab_size, dim)), "gain": jnp.ones(dim), "blocks": blocks}
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(LR, weight_decay=0.01))
    state = params, optimizer.init(params)

    def run(batch, case):
        nonlocal state
        state, loss = step(state, batch.tokens.numpy(), batch.targets.numpy())
        return loss

    run.peak_bytes = lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    return run
