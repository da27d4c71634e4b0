"""`zoo train`: from settings to a trained model."""

import dataclasses
import itertools
import os
import sys
from pathlib import Path

import parallel
import zoo
from parallel._jit.executable import check_compiler
from parallel._sharding.agreement import agree
from zoo._cli.data import check_data, training_data
from zoo._cli.flags import flag
from zoo._cli.model import Chosen, choose_model
from zoo._cli.settings import Settings
from zoo._errors import InputError
from zoo._training.report import METRICS


def run(settings: Settings) -> None:
    # What can be wrong is checked in the order of how long that takes.
    settings.check()
    mesh = _mesh(settings)
    agree(mesh, {flag(k): v for k, v in dataclasses.asdict(settings).items() if k not in ("data", "out")})
    check_data(settings, settings.accumulate)
    if settings.compile and mesh.device.type == "cpu":
        check_compiler()
    where = {"mesh": mesh} if settings.shard_params and mesh.size > 1 else {"device": mesh.device}
    chosen = choose_model(settings, settings.seed, **where)
    model = chosen.model
    out = _folder(settings, chosen) if mesh.rank == 0 else None
    data = training_data(settings, chosen.tokenizer, model.config.vocab_size, settings.seed, settings.accumulate)
    agree(mesh, data.identity | chosen.identity)

    def say(text: str) -> None:
        if mesh.rank == 0:
            print(text, file=sys.stderr, flush=True)

    size = sum(shape.numel() for shape in model.shapes.values())
    say(f"model: {settings.model}, {size:,} parameters, on {mesh.device.type}" + f", {mesh}" * (mesh.size > 1))
    say(data.summary)

    optimizer = _optimizer(settings, chosen)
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
    state = zoo.train(
        step,
        zoo.TrainState.create(chosen.params(), optimizer, seed=settings.seed, freeze=chosen.freeze),
        data.batches,
        steps=settings.steps,
        held_out=data.held_out,
        eval_every=settings.eval_every if data.held_out else None,
        out=out,
    )
    # One weight at a time, so that only the host memory of rank 0 ever holds the whole model.
    params = {}
    for name, weight in state.params.items():
        whole = parallel.gather(weight)
        params[name] = whole.cpu() if mesh.size > 1 and out else whole if out else weight
    if out:
        say(f"saved {chosen.export(params, out)}, and each step's metrics in {out / METRICS}")


def _mesh(settings: Settings) -> parallel.Mesh:
    axes = settings.axes() or {"data": int(os.environ.get("WORLD_SIZE", "1"))}
    try:
        return parallel.Mesh(device=settings.device, timeout=None, **axes)
    except ValueError as error:
        raise InputError(str(error).removesuffix(" In one process, use Mesh.simulated.")) from None


def _folder(settings: Settings, chosen: Chosen) -> Path:
    numbered = (Path("runs", f"{Path(settings.model).name}-{n}") for n in itertools.count(1))
    out = settings.out or next(path for path in numbered if not path.exists())
    if (out / "final").exists() or ((out / METRICS).is_file() and (out / METRICS).stat().st_size):
        raise InputError(f"{out} already holds a run. Choose another --out, or delete that folder.")
    chosen.check_export(out)
    return out


def _optimizer(settings: Settings, chosen: Chosen) -> zoo.optim.Optimizer:
    peak = chosen.default_lr if settings.lr is None else settings.lr
    warmup = settings.steps // 10 if settings.warmup_steps is None else settings.warmup_steps
    lr, decay = zoo.optim.warmup_cosine(peak, warmup, settings.steps, end=peak / 10), settings.weight_decay
    update = zoo.optim.adamw(lr, betas=(0.9, 0.95), weight_decay=decay, decay=lambda name, weight: weight.ndim > 1)
    if settings.optimizer == "muon":
        muon = zoo.optim.muon(lr, weight_decay=decay, match_adamw=True)
        update = zoo.optim.partition(lambda name, weight: weight.ndim == 2 and name.startswith("blocks."), muon, update)
    return zoo.optim.chain(zoo.optim.clip_by_global_norm(settings.clip), update)
