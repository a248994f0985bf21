"""Containers that report their changes, so that a step need not look through hundreds of them."""

import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from flowtt_torchrec import internals
from flowtt_torchrec.ops.member import Group

Listener = Callable[[], None]


def weak_listener(method: Callable[..., None], *arguments: Any) -> Callable[..., None]:
    """What calls the bound `method` with `arguments` for as long as its object lives."""
    reference = weakref.WeakMethod(method)

    @internals.never_compiled_alone
    def listener(*_: Any) -> None:
        live = reference()
        if live is not None:
            live(*arguments)

    return listener


def _nobody() -> None:
    """The listener of a container that nothing watches."""


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def reporting(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        self.on_change()
        return result

    return reporting


class WatchedDict(dict[Any, Any]):
    """Calls `on_change` after each change, and `on_drop` when it is freed. A copy or a pickle of it is not watched."""

    on_change: Listener = staticmethod(_nobody)
    on_drop: Listener = staticmethod(_nobody)

    __setitem__ = _reporting(dict.__setitem__)
    __delitem__ = _reporting(dict.__delitem__)
    __ior__ = _reporting(dict.__ior__)
    clear = _reporting(dict.clear)
    pop = _reporting(dict.pop)
    popitem = _reporting(dict.popitem)
    setdefault = _reporting(dict.setdefault)
    update = _reporting(dict.update)

    def __del__(self) -> None:
        self.on_drop()

    def __reduce_ex__(self, _protocol: Any) -> Any:
        # Unlike `dict`, this class is one that `torch.load(weights_only=True)` may call.
        return OrderedDict, (), None, None, iter(self.items())


class WatchedList(list[Any]):
    """Calls `on_change` after each change of its members. A copy or a pickle of it is not watched."""

    on_change: Listener = staticmethod(_nobody)

    __setitem__ = _reporting(list.__setitem__)
    __delitem__ = _reporting(list.__delitem__)
    __iadd__ = _reporting(list.__iadd__)
    append = _reporting(list.append)
    clear = _reporting(list.clear)
    extend = _reporting(list.extend)
    insert = _reporting(list.insert)
    pop = _reporting(list.pop)
    remove = _reporting(list.remove)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return list, (), None, iter(self)


def watched(container: Any, on_change: Listener) -> Any:
    """What takes the place of a dict or list, and reports to `on_change`. One that is watched already stays."""
    if not isinstance(container, WatchedDict | WatchedList):
        container = WatchedDict(container) if isinstance(container, dict) else WatchedList(container)
    container.on_change = on_change
    return container


def _has_other_holders(holder: list[Any], place: int) -> bool:
    """Whether anything but `holder` refers to its entry at `place`."""
    alone: list[Any] = [{}]
    return sys.getrefcount(holder[place]) > sys.getrefcount(alone[0])


class OptimizerWatch:
    """Knows which groups have new options, and whether the state of `parameters` has other tensors.

    `apply_optimizer_in_backward` makes an optimizer for each parameter, so there may be thousands of groups. Each is
    replaced by a dict that reports its changes. A group that the program holds itself must stay the same object, so it
    is compared with a copy in every step.

    Args:
        parameters: for each group, those of its parameters whose state is to be watched.
    """

    def __init__(self, parameters: dict[Group, list[Tensor]]) -> None:
        self.is_outdated = False
        self._changed: set[Group] = set()
        self._copies: dict[Group, dict[str, Any]] = {}
        outdate = weak_listener(self._outdate)
        for group, own in parameters.items():
            self._watch_options(group, outdate)
            self._watch_state(group.optimizer.state, own, outdate)
        optimizers = {group.optimizer for group in parameters}
        self._hooks = [optimizer.register_load_state_dict_post_hook(outdate) for optimizer in optimizers]

    def __del__(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def take_changed_groups(self) -> set[Group]:
        """The groups whose options have changed since the last call."""
        for group, copy in self._copies.items():
            if group.options != copy:
                self._copies[group] = dict(group.options)
                self._changed.add(group)
        changed = self._changed
        self._changed = set()
        return changed

    def _watch_options(self, group: Group, outdate: Listener) -> None:
        groups = group.optimizer.param_groups
        if not isinstance(group.options, WatchedDict) and _has_other_holders(groups, group.place):
            self._copies[group] = dict(group.options)
            return
        # A strong reference to `group` would make a cycle through its optimizer.
        on_change = weak_listener(self._note_change, weakref.ref(group.optimizer), group.place)
        options = watched(group.options, on_change)
        options.on_drop = outdate
        groups[group.place] = options

    def _watch_state(self, state: Any, parameters: Iterable[Tensor], outdate: Listener) -> None:
        for parameter in parameters:
            if parameter in state:
                state[parameter] = watched(state[parameter], outdate)
                state[parameter].on_drop = outdate

    def _note_change(self, optimizer: Any, place: int) -> None:
        self._changed.add(Group(optimizer(), place))

    def _outdate(self) -> None:
        self.is_outdated = True
