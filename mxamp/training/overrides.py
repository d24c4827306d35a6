"""Putting a subclass's own reduction or update, which mxamp cannot look into, on an `Agenda`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Callable

from mxamp._mxnet import NDArray
from mxamp._util.agenda import Action, Agenda
from mxamp.errors import AmpError
from mxamp.optim.updater import MasterUpdater
from mxamp.training.step.carried import follower


def unrepeatable(function: Callable[[], object], what: str) -> Action:
    is_begun = False

    def action() -> None:
        nonlocal is_begun
        if is_begun:
            raise AmpError(
                f"the last step failed while its Trainer was {what}, and how far it got is not "
                "known. No weight has changed; run the backward pass again."
            )
        is_begun = True
        function()

    return action


def tracked_updates(updaters: Sequence[MasterUpdater], update: Callable[[], None]) -> list[Action]:
    """`update` calls the updaters. When it is repeated, they leave out what they have done."""
    begun: dict[tuple[int, Hashable], Agenda] = {}

    def attempt() -> None:
        done = set(begun)

        def on_call(
            updater: MasterUpdater,
            indices: Sequence[Hashable],
            grads: Sequence[NDArray],
            weights: Sequence[NDArray],
        ) -> None:
            left = [i for i, index in enumerate(indices) if (id(updater), index) not in done]
            chosen = [indices[i] for i in left]
            values = [follower.precise.values_of(grads[i]) for i in left]
            agenda = Agenda(updater.actions(chosen, values, [weights[i] for i in left]))
            begun.update({(id(updater), index): agenda for index in chosen})
            agenda.run()

        for agenda in begun.values():
            agenda.run()
        try:
            for updater in updaters:
                updater.on_call = on_call
            update()
        finally:
            for updater in updaters:
                updater.on_call = None

    # A subclass may change weights without the updaters. The empty action marks the agenda as
    # begun, so that a step which fails in it is finished later, and not dropped.
    return [lambda: None, attempt]
