"""What surrounds one micro-batch's passes: its slots' states, and whether it is only a filler."""

import contextlib
import contextvars
from collections.abc import Iterator

from robusttrain.data.reading import StepBatches
from robusttrain.distributed.sync_bn import SyncBN
from robusttrain.engine.carry import SlotStates

is_filler = contextvars.ContextVar("is_filler", default=False)


@contextlib.contextmanager
def micro_batch(
    fetched: StepBatches, number: int, slots: SlotStates | None, sync_bn: SyncBN | None = None
) -> Iterator[None]:
    """A rank with no sample still has to answer SyncBN. It runs a filler, which adds nothing."""
    with contextlib.ExitStack() as stack:
        if slots:
            stack.enter_context(slots.serving(fetched.visits[number]))
        if sync_bn and not fetched.indices[number]:
            stack.enter_context(sync_bn.left_out())
            stack.callback(is_filler.reset, is_filler.set(True))
        yield
