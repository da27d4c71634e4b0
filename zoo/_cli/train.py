"""`zoo train`: from settings to a trained model."""

import dataclasses
import functools
import shlex
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import parallel
import zoo
from layers._core import some
from parallel._internal import Channel, agree
from zoo._cli import lean, losses, resume
from zoo._cli.checksum import weights_checksum
from zoo._cli.choices import telling_choices
from zoo._cli.data import Data, check_data, training_data
from zoo._cli.epochs import in_steps
from zoo._cli.finish import export_model, why_unusable
from zoo._cli.machine import say
from zoo._cli.model import ModelChoice, choose_model
from zoo._cli.plan import advice_for_run
from zoo._cli.settings import Settings
from zoo._cli.step import make_optimizer, make_step
from zoo._cli.untrained import untrained_end_notice
from zoo._data.read.hub import same_commits
from zoo._errors import InputError
from zoo._pretrained.save import check_savable
from zoo._training.checkpoint.identity import model_identity
from zoo._training.checkpoint.manifest import saved_steps
from zoo._training.checkpoint.ranks import on_rank_zero
from zoo._training.run.folder import locked, read_record
from zoo._training.run.upgrade import reading_notice
from zoo._training.step.fitted import Fitted


def run(settings: Settings) -> None:
    # The quickest checks come first, so that a typo does not wait for a download.
    settings.validate()
    mesh = settings.connect()
    settings.check_host_memory_limit(mesh.device.type)
    channel = Channel(mesh)
    with ExitStack() as stack:
        stack.enter_context(telling_choices(lambda text: say(mesh, text)))
        stack.enter_context(same_commits([*settings.data, *settings.eval_data], channel))
        with channel.patiently():
            check_data(settings, settings.accumulate)
            settings.check_compiler(mesh)
        given = settings.out and settings.out.expanduser()
        if given and on_rank_zero(channel, given.exists):
            stack.enter_context(locked(given, channel))
        asked = settings.frozen_dtype
        if settings.has_frozen_weights and asked is None:
            earlier = on_rank_zero(channel, lambda: resume.earlier_frozen_dtype(settings))
            settings = settings._with_frozen_dtype(mesh.device.type == "cuda", earlier)
        loading = settings.where(mesh) | lean.loading(settings)
        chosen = choose_model(settings, settings.seed, channel, **loading)
        frozen = losses.load_frozen(settings, chosen, channel, **loading)
        chosen = losses.with_loss(settings, chosen, frozen, channel)
        model = chosen.model
        on_rank_zero(channel, lambda: check_savable(model, (given or Path("runs", "new")) / "final", chosen.tokenizer))
        epochs, (out, data, settings, identity) = settings.epochs, _find_run(settings, chosen, mesh, channel)
        stack.enter_context(locked(out, channel))
        old = on_rank_zero(channel, lambda: resume.earlier_settings(out, identity))
        settings = dataclasses.replace(resume.resolved(settings, chosen.default_lr, identity, old), out=out)
        if on_rank_zero(channel, lambda: resume.is_finished(out, settings)):
            length = "--epochs" if epochs else "--steps"
            return say(mesh, f"{out} has finished its {settings.steps} steps. A larger {length} extends the run.")

        size = sum(shape.numel() for shape in model.shapes.values())
        where = f"{mesh.device.type}, {mesh}" if mesh.size > 1 else mesh.device.type
        where += f", the frozen ones in {settings.frozen_dtype}" * bool(settings.frozen_dtype)
        say(mesh, f"model: {settings.model}, {size:,} parameters, on {where}")
        if loss_in_words := losses.description(settings, frozen):
            say(mesh, loss_in_words)
        say(mesh, f"{data.summary}\nfolder: {out}")
        if settings.offload_optimizer and mesh.device.type == "cpu":
            say(mesh, "warning: --offload-optimizer saves nothing on a CPU, whose memory is the host's.")
        if epochs:
            say(mesh, f"--epochs {epochs:g} is {settings.steps:,} step{'s' * (settings.steps > 1)}")
        if notice := on_rank_zero(channel, lambda: resume.schedule_notice(out, old, settings)):
            say(mesh, notice)
        with channel.patiently():
            if data.batches._is_released and (notice := _reading_notice(out, data, settings, chosen)):
                say(mesh, notice)
        if not settings.streaming and (unused := on_rank_zero(channel, lambda: _unused(settings, chosen, data))):
            say(
                mesh,
                f"warning: the data never has {some(list(map(repr, unused)))} of --add-tokens. Check the spelling.",
            )
        trained = chosen.trained.stopping(after_turns=data.batches._has_answers)
        # Without run.json, only the loop finds out whether the checkpoints are this model's.
        on_rank_zero(channel, lambda: trained.save_files(out) if read_record(out) or not saved_steps(out) else None)
        optimizer = make_optimizer(settings, chosen)
        state = _first_state(settings, chosen, optimizer, data, mesh)
        loss = losses.make_loss(settings, model, frozen or losses.first_weights(settings, model, state), mesh)
        step = make_step(settings, model, optimizer, mesh, loss)
        if isinstance(step._step, Fitted):
            step._step.advise = functools.partial(advice_for_run, settings, mesh)
        same_names = (
            "steps",
            "max_skips",
            "save_every",
            "keep",
            "keep_best",
            "tensorboard",
            "wandb",
            "mlflow",
            "profile",
        )
        state = zoo.train(
            step,
            state,
            data.batches,
            held_out=data.held_out,
            eval_every=settings.eval_every if data.held_out else None,
            out=out,
            identity=identity,
            # A default that depends on the machine goes unsaid.
            settings=resume.recorded(settings) | ({} if settings.frozen_dtype == "nf4" else {"frozen_dtype": asked}),
            **{name: getattr(settings, name) for name in same_names},
        )
        if fault := why_unusable(step, state, data, settings.accumulate, out, channel):
            raise InputError(f"{fault} No model is exported. Start again with another --out.")
        export_model(state, trained, mesh, out)
        if settings.keep_best:
            say(mesh, f"for the best checkpoint's model: zoo export {shlex.quote(str(out))} --step best --out DIR")


def _find_run(
    settings: Settings, chosen: ModelChoice, mesh: parallel.Mesh, channel: Channel
) -> tuple[Path, Data, Settings, dict[str, Any]]:
    """The run's folder, its data, the settings with --epochs as --steps, and its identity."""
    given = settings.out and settings.out.expanduser()

    def find(released: bool) -> tuple[Path | None, Data, Settings, dict[str, Any]]:
        with channel.patiently():  # one host may have the tokens in its cache, and another not
            data = _data(settings, chosen, released)
            counted = in_steps(settings, data)
        identity = _identity(settings, chosen, data, mesh, channel)
        fresh = resume.resolved(counted, chosen.default_lr, identity, {})
        out = given or on_rank_zero(channel, lambda: str(resume.unfinished(fresh, identity) or ""))
        return Path(out) if out else None, data, counted, identity

    found = None
    if on_rank_zero(channel, lambda: resume.may_have_old_reading(settings)):
        with nullcontext() if given else suppress(InputError):  # then that run under runs/ is another command's
            found = find(released=True)
    out, data, counted, identity = found if found and found[0] else find(released=False)
    return out or Path(on_rank_zero(channel, lambda: str(resume.new_folder(settings)))), data, counted, identity


def _data(settings: Settings, chosen: ModelChoice, released: bool = False) -> Data:
    config, accumulate = chosen.model.config, settings.accumulate
    data = training_data(settings, chosen.tokenizer, config.vocab_size, settings.seed, accumulate, released, config)
    if settings.keep_best and not data.held_out:
        raise InputError(
            "--keep-best goes by the held-out loss, and --data is too small to spare any. Add --eval-data."
        )
    return data


def _first_state(
    settings: Settings, chosen: ModelChoice, optimizer: zoo.optim.Optimizer, data: Data, mesh: parallel.Mesh
) -> zoo.TrainState:
    params = lean.with_weight_dtype(settings, chosen.params())
    state = zoo.TrainState.create(params, optimizer, seed=settings.seed, freeze=chosen.freeze)
    if data.batches._has_answers and (notice := untrained_end_notice(state, chosen.tokenizer)):
        say(mesh, notice)
    return state


def _reading_notice(out: Path, data: Data, settings: Settings, chosen: ModelChoice) -> str | None:
    return reading_notice(out, data.batches, lambda: _data(settings, chosen).batches)


def _identity(
    settings: Settings, chosen: ModelChoice, data: Data, mesh: parallel.Mesh, channel: Channel
) -> dict[str, Any]:
    """What must not change on a resume."""
    identity = data.identity | chosen.identity | {"--seed": settings.seed, "--optimizer": settings.optimizer}
    identity |= lean.identity(settings)
    agree(mesh, identity)
    identity = model_identity(chosen.model) | {name: x for name, x in identity.items() if name != "the model"}
    if settings.has_new_weights:
        return identity
    return identity | {"the checksum of --model's weights": weights_checksum(settings.model, chosen.params(), channel)}


def _unused(settings: Settings, chosen: ModelChoice, data: Data) -> list[str]:
    """The new tokens that nothing would teach. They have the tokenizer's last ids."""
    end = chosen.tokenizer.vocab_size
    unseen = dict(enumerate(settings.add_tokens, first := end - len(settings.add_tokens)))
    for ids in (corpus._ids for _, corpus in data.corpora):
        for at in range(0, len(ids), 2**22):
            if not unseen:
                return []
            part = ids[at : at + 2**22]
            for n in set(part[part >= first].tolist()):
                unseen.pop(n, None)
    return list(unseen.values())
