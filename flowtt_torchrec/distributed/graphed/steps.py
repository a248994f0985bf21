"""Chooses how to take each step.

The first step of a form runs as the job wrote it, and is watched. The second runs on fixed buffers, and is then
captured. Later ones are replays. So each batch makes exactly one step.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from flowtt_torchrec.distributed.graphed import device as graphs
from flowtt_torchrec.distributed.graphed.agreement import CAPTURE, EAGER, STOCK, agree
from flowtt_torchrec.distributed.graphed.batches import Staged
from flowtt_torchrec.distributed.graphed.captured import CapturedStep, Lookups, Output, Room
from flowtt_torchrec.distributed.graphed.device import NotCapturable
from flowtt_torchrec.distributed.graphed.gradients import Loans
from flowtt_torchrec.distributed.graphed.job import Job, global_modes
from flowtt_torchrec.distributed.graphed.watching import Watcher
from flowtt_torchrec.ops.peers import Peers
from flowtt_torchrec.ops.store import Store

# The forms that are remembered, with their graphs. The one that was used longest ago makes room.
KEPT_FORMS = 8
# Graphs are given up once at most half of this many latest steps were replays.
JUDGED_STEPS = 64
# After a change to their rate, dense tables are updated outside the graph until it has stayed for this many steps.
# The number doubles whenever that has not lasted, so a schedule causes few captures.
STEADY_STEPS = 16


class Form(NamedTuple):
    """All that a graph takes for granted. `fbgemm_options` is None while FBGEMM's updates stay outside the graph."""

    batch: Hashable
    job: Job
    modes: Hashable
    tt_tables: Hashable
    fbgemm_options: Hashable


@dataclasses.dataclass
class _Known:
    """A form whose first step has been watched. `number` counts the captures before that of `step`."""

    lookups: Lookups
    room: Room
    step: CapturedStep | None = None
    number: int = CAPTURE


class Steps:
    """Runs the forward and backward passes of `model`. Call `choose`, and then `take`.

    Attributes:
        replays, captures: how many there have been.

    Raises:
        NotCapturable: if the model or the device rules out graphs from the start.
    """

    def __init__(self, model: Any, device: torch.device) -> None:
        if not graphs.has_graphs(device):
            raise NotCapturable(f"the device is {device.type}")
        self._device = device
        self._job = Job(model)
        self._peers = Peers(self._job.group) if self._job.group else None
        self._recorder = graphs.Recorder(device, has_collectives=self._job.group is not None)
        self._loans = Loans()
        self._known: collections.OrderedDict[Form, _Known] = collections.OrderedDict()
        self._were_replays: collections.deque[bool] = collections.deque(maxlen=JUDGED_STEPS)
        self._refusal: str | None = None
        self._last_change = "the shape of the batch, or a Python value in it,"
        self._checked_stores: object = None
        self._fbgemm_options: Hashable = None
        self._needed_steady_steps = STEADY_STEPS
        self._steady_steps = STEADY_STEPS
        self._numbers = itertools.count()
        self._form: Form | None = None
        self._way = EAGER
        self.replays = 0
        self.captures = 0

    def choose(self, staged: Staged) -> None:
        """Decide how to take the step on `staged`. Raises `NotCapturable`, on all ranks alike, to give graphs up."""
        self._loans.take_back()
        self._form = None
        self._way = EAGER
        if self._peers and not self._job.model.training:
            # Ranks may have different numbers of batches to evaluate, so they cannot agree on anything.
            return
        try:
            wish = self._wish(staged)
        except NotCapturable as error:
            self._refusal = str(error)
            wish = STOCK
        self._way = agree(self._peers, wish) if self._peers else wish
        if self._way == STOCK:
            raise NotCapturable(self._refusal or "another rank cannot capture its step")
        self._were_replays.append(self._way >= 0)

    def take(self, staged: Staged) -> Any:
        """Returns the model's output."""
        if self._way == EAGER:
            return self._take_eagerly(staged)
        assert self._form is not None
        known = self._known[self._form]
        if self._way == CAPTURE:
            return self._take_and_capture(known, self._form.job, staged)
        assert known.step is not None
        output, gradients = known.step.replay(staged)
        self._loans.accumulate(gradients)
        self.replays += 1
        return output

    def _wish(self, staged: Staged) -> int:
        refusal = self._refusal or staged.refusal
        if refusal:
            raise NotCapturable(refusal)
        if self._were_replays.count(False) >= JUDGED_STEPS // 2:
            raise NotCapturable(f"{self._last_change} changes too often")
        form = self._form_of(staged)
        if not staged.can_be_padded():
            return EAGER
        self._form = form
        known = self._known.get(form)
        if known is None:
            return EAGER
        self._known.move_to_end(form)
        return known.number if known.room.holds(known.lookups.counts(staged)) else CAPTURE

    def _form_of(self, staged: Staged) -> Form:
        if not self._job.is_current():
            if self._job.trains == self._job.model.training:
                self._last_change = self._job.first_change()
            self._job = Job(self._job.model)
        job = self._job
        trains = job.trains
        if trains and torch.are_deterministic_algorithms_enabled():
            raise NotCapturable("deterministic algorithms are on")
        for collection in job.collections:
            collection.follow_writes()
        stores = [part.module.store for part in job.parts if part.is_tt]
        tt_tables = tuple(store.before_replay(trains) for store in stores)
        if trains:
            self._check_stores(stores, tt_tables)
        options = self._steady_fbgemm_options() if trains else ()
        return Form(staged.form, job, global_modes(self._device), tt_tables, options)

    def _check_stores(self, stores: list[Store], tt_tables: Hashable) -> None:
        """Raise if one of them needs the host in every step. They are asked again only after a change."""
        state = tt_tables, [store.changes for store in stores]
        if state == self._checked_stores:
            return
        for store in stores:
            reason = store.why_not_capturable()
            if reason:
                raise NotCapturable(reason)
        self._checked_stores = state

    def _steady_fbgemm_options(self) -> Hashable:
        """None if they have changed of late."""
        options = tuple(part.fbgemm_options() for part in self._job.parts if part.fused is not None)
        has_changed = self._fbgemm_options is not None and options != self._fbgemm_options
        self._fbgemm_options = options
        self._steady_steps += 1
        if has_changed:
            if self._steady_steps > self._needed_steady_steps:
                self._needed_steady_steps *= 2
            self._steady_steps = 0
        return options if self._steady_steps >= self._needed_steady_steps else None

    def _take_eagerly(self, staged: Staged) -> Any:
        form = self._form
        model = self._job.model
        watcher = None
        if form is None or form in self._known:
            losses, output = model(staged.batch)
        else:
            watcher = Watcher(form.job, staged, self._device)
            losses, output = watcher.forward()
        try:
            output = Output.of(output).copy()
        except NotCapturable as error:
            self._refusal = str(error)
        if model.training:
            torch.sum(losses, dim=0).backward()
        if form is not None and watcher is not None:
            self._refusal = self._refusal or watcher.refusal
            lookups = Lookups(watcher.calls, staged, keeps_fbgemm_outside=form.fbgemm_options is None)
            self._known[form] = _Known(lookups, Room(lookups.counts(staged)))
            if len(self._known) > KEPT_FORMS:
                self._known.popitem(last=False)
        return output

    def _take_and_capture(self, known: _Known, job: Job, staged: Staged) -> Any:
        known.room = known.room.grown_for(known.lookups.counts(staged))
        known.step = None
        known.number = CAPTURE
        number = next(self._numbers)
        step = CapturedStep(job, known.lookups, known.room, staged)
        output, gradients = step.warm_up(staged, self._recorder)
        try:
            step.capture(self._recorder)
        except NotCapturable as error:
            self._refusal = str(error)
        else:
            known.step = step
            known.number = number
            self.captures += 1
        self._loans.accumulate(gradients)
        return output
