"""A model as a pure function of its parameters."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

import layers
import parallel
from layers import Context, Logits, Mask, Rope
from layers._core import (
    Params,
    Remat,
    as_seed,
    check_dtype,
    check_params,
    check_remat,
    dropping,
    dtype_for,
    initial_weights,
    nf4,
)
from parallel._internal import LayoutName, Strategy, as_mesh, check_layout, check_strategy, map_with_context
from zoo._errors import InputError
from zoo._head_start import head_start
from zoo._models.batch import NO_TARGET
from zoo._models.config import Config
from zoo._models.decoder import Decoder, build_decoder
from zoo._models.dropout import check_dropout, places_of, with_seeds
from zoo._models.matrices import with_float8
from zoo._models.table import describe, table

Precision = Literal["float32", "bfloat16", "float8"]

# (what the module returned, this rank's targets) -> a tensor for each token, or a pytree of sums over the tokens
Finish = Callable[..., Any]


class Model:
    """A decoder's `Config`, or your own module, as a function of (params, tokens). It holds no weights.

    Your module's `forward(tokens, context)` returns `layers.Logits` or a tensor of logits, and mixes tokens only
    through the `layers.Context`.

    Args:
        precision: of matrix products. By default, that of the parameters. "float8" is for the linear layers of the
            blocks, with bfloat16 elsewhere.
        remat: what the backward pass recomputes in each block: "none", "keep_attention", "keep_attention_offload",
            "full" or "offload".
        layout: which tokens each rank of a mesh holds; see `parallel.sharded_attention`.
        strategy: how ranks reach each other's keys; likewise.

    >>> model = Model(preset("tiny"))
    >>> model(model.init(seed=0), torch.tensor([[1, 2, 3]])).shape
    torch.Size([1, 3, 257])
    """

    _has_short_repr = True  # which `jit` shows in its reasons

    def __init__(
        self,
        config: Config | nn.Module,
        *,
        precision: Precision | None = None,
        remat: Remat = "none",
        layout: LayoutName | None = None,
        strategy: Strategy = "auto",
    ) -> None:
        if not isinstance(config, Config | nn.Module):
            raise TypeError(
                f"Model takes a Config, as from zoo.preset(...), or an nn.Module, got {type(config).__name__}."
            )
        if precision not in (None, *get_args(Precision)):
            raise ValueError(f'precision must be "float32", "bfloat16" or "float8", got {precision!r}.')
        if str(remat) == "auto":
            raise ValueError('remat="auto" depends on the optimizer and the batch. Pass it to zoo.train_step.')
        check_remat(remat)
        check_layout(layout or "zigzag")
        check_strategy(strategy)
        module = build_decoder(config) if isinstance(config, Config) else config
        self._module = with_float8(module, precision == "float8")
        # float8 works on a copy, which would miss what the user does to their module later, such as `eval()`.
        self._original = config if precision == "float8" and not isinstance(config, Config | Decoder) else None
        self._options: dict[str, Any] = {"precision": precision, "remat": remat, "layout": layout, "strategy": strategy}

    def with_options(self, **options: Any) -> "Model":
        """The same model with other values of the constructor's keyword arguments."""
        return Model(self._module if self._original is None else self._original, **self._options | options)

    def with_dropout(self, seed: Tensor | int, dropout: float = 0.0, *, lora_dropout: float = 0.0) -> "Model":
        """The model for one training step of your own, with the masks of this seed. The rates are `train_step`'s.

        >>> model, tokens = Model(preset("tiny")), torch.arange(8)
        >>> torch.equal(*(model.with_dropout(seed, 0.1)(model.init(), tokens) for seed in (0, 1)))
        False
        """
        check_dropout(self._module, dropout, lora_dropout)
        if (seed := as_seed(seed)).dim():
            raise ValueError(f"A model takes one seed, a tensor [], got {list(seed.shape)}.")
        return _Dropping(self, seed, dropout, lora_dropout) if dropout or lora_dropout else self

    @property
    def config(self) -> Config:
        """The decoder's options."""
        if not isinstance(self._module, Decoder):
            raise TypeError(f"{type(self._module).__name__} is not the zoo's decoder, so it has no Config.")
        return self._module.config

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """The name and shape of each parameter."""
        return {name: weight.shape for name, weight in self._module.named_parameters()}

    def init(
        self, seed: int = 0, *, dtype: torch.dtype = torch.float32, device: Any = None, mesh: Any = None
    ) -> Params:
        """New parameters, the same on any device and mesh. With `mesh`, each rank keeps only its share."""
        check_dtype(dtype)
        with head_start(shapes := self.shapes, device, mesh):
            drawn = initial_weights(self._module, seed)
            return {name: place(x.to(dtype_for(name, shapes, dtype)), device, mesh) for name, x in drawn}

    def __call__(
        self,
        params: Mapping[str, Tensor],
        tokens: Tensor,
        segments: Tensor | None = None,
        mesh: Any = None,
        *,
        mask: Mask | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """tokens [..., T] -> logits [..., T, vocab]. `mask` replaces `causal()`; documents never see each other."""
        return self._run(_logits, params, tokens, segments, mesh, mask, positions)

    def hidden(
        self,
        params: Mapping[str, Tensor],
        tokens: Tensor,
        segments: Tensor | None = None,
        mesh: Any = None,
        *,
        mask: Mask | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """As calling the model, but what goes into the head: [..., T, dim], after the last norm."""
        return self._run(_hidden, params, tokens, segments, mesh, mask, positions)

    def _run(
        self,
        finish: Finish,
        params: Mapping[str, Tensor],
        tokens: Tensor,
        segments: Tensor | None,
        mesh: Any,
        mask: Mask | None,
        positions: Tensor | None,
        targets: Tensor | None = None,
        summed: bool = False,
        with_aux: bool = False,
    ) -> Any:
        def local(module: nn.Module, params: Params, context: Context, tokens: Tensor, *targets: Tensor) -> Any:
            result = finish(layers.apply(module, params, tokens, context), *targets)
            return (result, {name: context.aux[name] for name in sorted(context.aux)}) if with_aux else result

        return self._on_ranks(local, params, tokens, segments, mesh, mask, positions, targets, summed)

    def _on_ranks(
        self,
        f: Callable[..., Any],
        params: Mapping[str, Tensor],
        tokens: Tensor,
        segments: Tensor | None,
        mesh: Any,
        mask: Mask | None,
        positions: Tensor | None,
        targets: Tensor | None,
        summed: bool,
    ) -> Any:
        """`f(module, params, context, tokens, *targets)` for each rank's tokens, with results as a `Finish` has."""
        module, options = self._current(), self._options
        check_params(module, params)
        params = {name: params[name] for name in sorted(params)}  # the same order on every rank
        params = params if torch.compiler.is_dynamo_compiling() else parallel.gather(params)
        dtype = self._dtype(params)
        context = Context.create(tokens, segments, mask=mask, positions=positions, dtype=dtype, remat=options["remat"])
        if context._offsets is not None:
            _check_shared_prompts(module, tokens.shape[-1])
        per_token = [(tokens, 0)] if targets is None else [(tokens, 0), (targets, NO_TARGET)]
        if drops := isinstance(self, _Dropping):
            module, places = self._seeded(module, tokens)
            per_token.append((places, 0))

        def local(params: Params, context: Context, blocks: Sequence[Tensor]) -> Sequence[Any]:
            if not drops:
                return [f(module, params, context, *blocks)]
            with dropping(module, blocks[-1]):
                return [f(module, params, context, *blocks[:-1])]

        if mesh is None:
            return local(params, context, [x for x, _ in per_token])[0]
        how = {"layout": options["layout"], "strategy": options["strategy"], "summed": summed}
        how["query_heads"] = module.config.heads if isinstance(module, Decoder) else None
        return map_with_context(local, as_mesh(mesh), context, per_token, params, **how)[0]

    def _with_module(self, module: nn.Module, kind: "type[Model] | None" = None) -> "Model":
        new = object.__new__(kind or type(self))
        new._module, new._original, new._options = module, None, self._options
        return new

    def _from_place(self, first: Tensor) -> "Model":
        """For a part of a batch that begins at its token number `first` [], and must get the same dropout."""
        return self

    def _without_dropout(self) -> "Model":
        return self._plain if isinstance(self, _Dropping) else self

    def _current(self) -> nn.Module:
        if self._original is None or torch.compiler.is_dynamo_compiling():
            return self._module
        return with_float8(self._original, True)

    def _dtype(self, params: Params) -> torch.dtype:
        """Of matrix products."""
        precision = "bfloat16" if self._options["precision"] == "float8" else self._options["precision"]
        return getattr(torch, precision) if precision else narrowest_matrix(params)

    def __repr__(self) -> str:
        size = sum(shape.numel() for shape in self.shapes.values())
        name = self.config.family if isinstance(self._module, Decoder) else type(self._module).__name__
        options = [f", {key}={x!r}" for key, x in self._options.items() if x not in (None, "none", "auto")]
        return f"Model({name}, {size:,} parameters{''.join(options)})"

    def _repr_html_(self) -> str:
        title = describe(self.config) if isinstance(self._module, Decoder) else type(self._module).__name__
        return table(title, self.shapes)


@dataclasses.dataclass(init=False, eq=False, repr=False)
class _Dropping(Model):
    """As a dataclass it is searched for tensors, such as its seed. `jit` takes a plain model as static."""

    def __init__(self, plain: Model, seed: Tensor, residual: float, lora: float, first_place: Any = 0) -> None:
        self._plain, self._seed, self._rates, self._first_place = plain, seed, (residual, lora), first_place

    # No fields, or a user's own parameters, which require gradients, would be found too.
    _module = property(lambda self: self._plain._module)  # type: ignore[assignment]
    _original = property(lambda self: self._plain._original)
    _options = property(lambda self: self._plain._options)

    def with_options(self, **options: Any) -> Model:
        return _Dropping(self._plain.with_options(**options), self._seed, *self._rates, self._first_place)

    def with_dropout(self, seed: Tensor | int, dropout: float = 0.0, *, lora_dropout: float = 0.0) -> Model:
        return self._plain.with_dropout(seed, dropout, lora_dropout=lora_dropout)

    def _with_module(self, module: nn.Module, kind: "type[Model] | None" = None) -> Model:
        return _Dropping(self._plain._with_module(module, kind), self._seed, *self._rates, self._first_place)

    def _from_place(self, first: Tensor) -> Model:
        return _Dropping(self._plain, self._seed, *self._rates, self._first_place + first)

    def _seeded(self, module: nn.Module, tokens: Tensor) -> tuple[nn.Module, Tensor]:
        """The module whose layers drop, and the places [..., T] of the tokens."""
        if torch.compiler.is_dynamo_compiling():
            raise RuntimeError("torch.compile cannot trace a model's dropout. Use parallel.jit.")
        return with_seeds(module, self._seed.to(tokens.device), *self._rates), places_of(tokens) + self._first_place


def _check_shared_prompts(module: nn.Module, length: int) -> None:
    if torch.compiler.is_dynamo_compiling():  # which in torch 2.11 cannot list a layer's attributes
        held = [getattr(layer, "rope", None) for layer in module.modules()]
    else:
        held = [x for layer in module.modules() for x in vars(layer).values()]
    for rope in (*held, *(module.config._ropes() if isinstance(module, Decoder) else ())):
        if isinstance(rope, Rope) and rope.scaling in ("dynamic", "longrope") and length > rope.original_length:
            raise InputError(
                f'Beyond {rope.original_length:,} tokens, "{rope.scaling}" RoPE reads a prompt in a way that depends '
                f"on its completion's length, so completions cannot share it, and these rows have {length:,}. Use "
                "shorter rows, or give each completion its own document in a zoo.Batch."
            )


def as_model(model: Model | nn.Module) -> Model:
    return model if isinstance(model, Model) else Model(model)


def place(x: Tensor, device: Any, mesh: Any) -> Tensor:
    """A whole parameter on the host, moved to where it will live."""
    if sharding_mesh(device, mesh) is None:
        return x.to(device or ("cpu" if mesh is None else as_mesh(mesh).device))
    return parallel.shard(x, mesh)


def sharding_mesh(device: Any, mesh: Any) -> parallel.Mesh | None:
    """The mesh, if parameters are split over it."""
    if mesh is None or as_mesh(mesh).size == 1 or as_mesh(mesh)._simulated:
        return None
    if device is not None and torch.device(device).type != as_mesh(mesh).device.type:
        raise ValueError(f"device is {device}, but the mesh runs on {as_mesh(mesh).device.type}. Leave device out.")
    return as_mesh(mesh)


def narrowest_matrix(params: Params) -> torch.dtype:
    dtypes = [x.dtype for x in params.values() if x.dim() > 1 and not nf4.is_packed(x)] or [torch.float32]
    return sorted(dtypes, key=lambda dtype: dtype.itemsize)[0]


def _logits(output: Logits | Tensor) -> Tensor:
    return output.dense() if isinstance(output, Logits) else output


def _hidden(output: Logits | Tensor) -> Tensor:
    if not isinstance(output, Logits):
        raise TypeError(
            "`hidden` needs a module that returns layers.Logits(hidden, weight), not the logits themselves."
        )
    return output.hidden
