"""`zoo train`: from settings to a trained model."""

import dataclasses
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path

import parallel
import zoo
from layers._nn.weights import Params
from parallel._jit.executable import check_compiler
from parallel._sharding.agreement import agree
from zoo._cli.settings import Settings
from zoo._data.corpus import load_corpus
from zoo._data.sources import open_source
from zoo._errors import InputError
from zoo._models.presets import PRESETS
from zoo._pretrained.save import check_savable
from zoo._training.report import METRICS


def run(settings: Settings) -> None:
    # What can be wrong is checked in the order of how long that takes.
    settings.check()
    buckets, mesh = _buckets(settings), _mesh(settings)
    agree(
        mesh,
        {f"--{k.replace('_', '-')}": v for k, v in dataclasses.asdict(settings).items() if k not in ("data", "out")},
    )
    data = list(settings.data) or None
    open_source(data, settings.text_column)
    if settings.compile and mesh.device.type == "cpu":
        check_compiler()
    model, tokenizer, make_params = _model(settings, mesh)
    out = _folder(settings, model, tokenizer) if mesh.rank == 0 else None
    corpus = load_corpus(data, tokenizer, text_column=settings.text_column, vocab_size=model.config.vocab_size)
    agree(mesh, {"the data's fingerprint": corpus.fingerprint, "the model": repr(model.config)})
    training, held_out = corpus.split(settings.held_out_tokens)
    batches = zoo.batches(training, tokenizer, buckets, seed=settings.seed, epochs=None)

    def say(text: str) -> None:
        if mesh.rank == 0:
            print(text, file=sys.stderr, flush=True)

    size = sum(shape.numel() for shape in model.shapes.values())
    say(f"model: {settings.model}, {size:,} parameters, on {mesh.device.type}" + f", {mesh}" * (mesh.size > 1))
    say(
        f"data: {corpus.documents:,} documents, {corpus.tokens:,} tokens"
        + (f", {held_out.tokens:,} of them held out" if held_out else ", none held out")
        + f"; {corpus.empty_records:,} empty records skipped" * (corpus.empty_records > 0)
    )
    shapes = ", ".join(f"{n:,} of {buckets.rows(length)} × {length}" for length, n in batches.steps_by_length.items())
    say(f"steps in an epoch: {shapes}; {batches.padding:.1%} padding")

    optimizer = _optimizer(settings, model)
    step = zoo.train_step(
        model.with_options(layout=settings.layout, strategy=settings.strategy),
        optimizer,
        mesh if mesh.size > 1 else None,
        remat=settings.remat,
        precision=settings.precision,
        accumulate=settings.accumulate,
        donate=True,
        # Run eagerly, a step would hold all the weights and gradients at once.
        compile=settings.compile or (mesh.size > 1 and settings.shard_params and "trace"),
    )
    longest = parallel.Buckets(buckets.lengths[-1:], buckets.tokens_per_step // settings.accumulate)  # one compilation
    state = zoo.train(
        step,
        zoo.TrainState.create(make_params(), optimizer, seed=settings.seed),
        batches,
        steps=settings.steps,
        held_out=zoo.batches(held_out, tokenizer, longest) if held_out else None,
        eval_every=settings.eval_every if held_out else None,
        out=out,
    )
    # One weight at a time, so that only the host memory of rank 0 ever holds the whole model.
    params = {}
    for name, weight in state.params.items():
        whole = parallel.gather(weight)
        params[name] = whole.cpu() if mesh.size > 1 and out else whole if out else weight
    if out:
        zoo.save(model, params, out / "final", tokenizer=tokenizer)
        say(f"saved the model in {out / 'final'}, and each step's metrics in {out / METRICS}")


def _buckets(settings: Settings) -> parallel.Buckets:
    length = settings.max_length or min(1024, settings.tokens_per_step or 1024)
    unit = length * settings.accumulate
    tokens = settings.tokens_per_step or -(-4096 // unit) * unit
    if tokens % unit:
        parts = f" times --accumulate ({settings.accumulate})" * (settings.accumulate > 1)
        raise InputError(f"--tokens-per-step ({tokens}) must be a multiple of --max-length ({length}){parts}.")
    return parallel.Buckets.up_to(length, tokens, count=settings.buckets)


def _mesh(settings: Settings) -> parallel.Mesh:
    axes = settings.axes() or {"data": int(os.environ.get("WORLD_SIZE", "1"))}
    try:
        return parallel.Mesh(device=settings.device, timeout=None, **axes)
    except ValueError as error:
        raise InputError(str(error).removesuffix(" In one process, use Mesh.simulated.")) from None


def _model(settings: Settings, mesh: parallel.Mesh) -> tuple[zoo.Model, zoo.Tokenizer, Callable[[], Params]]:
    name = settings.model
    where = {"mesh": mesh} if settings.shard_params and mesh.size > 1 else {"device": mesh.device}
    if name.lower() in PRESETS:
        tokenizer = zoo.load_tokenizer(settings.tokenizer) if settings.tokenizer else zoo.Tokenizer.bytes()
        config = zoo.preset(name)
        model = zoo.Model(dataclasses.replace(config, vocab_size=max(config.vocab_size, tokenizer.vocab_size)))
        return model, tokenizer, lambda: model.init(settings.seed, **where)  # type: ignore[arg-type]
    try:
        model, params = zoo.load(name, **where)  # type: ignore[arg-type]
    except InputError as error:
        hint = "" if "/" in name or Path(name).exists() else f" The presets are {', '.join(PRESETS)}."
        raise InputError(f"{error}{hint}") from None
    return model, zoo.load_tokenizer(settings.tokenizer or name), lambda: params


def _folder(settings: Settings, model: zoo.Model, tokenizer: zoo.Tokenizer) -> Path:
    numbered = (Path("runs", f"{Path(settings.model).name}-{n}") for n in itertools.count(1))
    out = settings.out or next(path for path in numbered if not path.exists())
    if (out / "final").exists() or ((out / METRICS).is_file() and (out / METRICS).stat().st_size):
        raise InputError(f"{out} already holds a run. Choose another --out, or delete that folder.")
    check_savable(model, out / "final", tokenizer)
    return out


def _optimizer(settings: Settings, model: zoo.Model) -> zoo.optim.Optimizer:
    default = 0.4 / model.config.dim if settings.model.lower() in PRESETS else 5e-5
    peak = default if settings.lr is None else settings.lr
    warmup = settings.steps // 10 if settings.warmup_steps is None else settings.warmup_steps
    adamw = zoo.optim.adamw(
        zoo.optim.warmup_cosine(peak, warmup, settings.steps, end=peak / 10),
        betas=(0.9, 0.95),
        weight_decay=settings.weight_decay,
        decay=lambda name, weight: weight.ndim > 1,
    )
    return zoo.optim.chain(zoo.optim.clip_by_global_norm(settings.clip), adamw)
