"""Different optimizers for different parameters."""

from typing import Any

from zoo._errors import InputError
from zoo.optim._base import Optimizer, Params, Selector, check_alike, check_state
from zoo.optim._rates import Rates, rates_of, with_rates


def partition(select: Selector, chosen: Optimizer, others: Optimizer) -> Optimizer:
    """`chosen` for the parameters where `select(name, p)` is true, and `others` for the rest.

    >>> optimizer = partition(lambda name, p: name == "a", optim.sgd(1.0), optim.sgd(0.5))
    >>> params = {"a": torch.ones(()), "b": torch.ones(())}
    >>> optimizer.update(params, optimizer.init(params), params)[0]
    {'a': tensor(-1.), 'b': tensor(-0.5000)}
    """
    optimizers = {"chosen": chosen, "others": others}

    def part(tree: Params, params: Params, side: str) -> Params:
        return {name: tree[name] for name in sorted(params) if bool(select(name, params[name])) == (side == "chosen")}

    def init(params: Params) -> dict[str, Any]:
        parts = {side: part(params, params, side) for side in optimizers}
        if not all(parts.values()):
            raise InputError(
                f"partition's selector chose {'all' if parts['chosen'] else 'none'} of the parameters, which leaves "
                f"one optimizer unused. Their names are like {sorted(params)[:3]}."
            )
        return {side: optimizer.init(parts[side]) for side, optimizer in optimizers.items()}

    def update(grads: Params, state: dict[str, Any], params: Params) -> tuple[Params, dict[str, Any]]:
        check_state("partition", state, set(optimizers))
        check_alike(params, grads=grads)
        updates: Params = {}
        states = {}
        for side, optimizer in optimizers.items():
            own, states[side] = optimizer.update(part(grads, params, side), state[side], part(params, params, side))
            updates |= own
        return dict(sorted(updates.items())), states

    def rates(state: dict[str, Any]) -> Rates:
        return [rate for side, optimizer in optimizers.items() for rate in rates_of(optimizer, state[side])]

    return Optimizer(init, with_rates(update, rates))
