"""Subscribing a trainer's own methods to the public `TrainerCallback` events."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers import Trainer, TrainerCallback


class _EventForwarder(TrainerCallback):
    def __init__(self, handlers: dict[str, Callable[[], None]]) -> None:
        for event, handler in handlers.items():
            setattr(self, event, lambda *args, handler=handler, **kwargs: handler())


@contextmanager
def handle_events(trainer: Trainer, run_first: bool = False, **handlers: Callable[[], None]) -> Iterator[None]:
    """Call `handlers` on the trainer's events inside the block. They read and change `trainer.control` directly.

    Args:
        trainer: The trainer that emits the events.
        run_first: Whether the handlers run before the existing callbacks, and not after them.
        **handlers: A function without parameters for each event name, such as `on_step_end`.
    """
    forwarder = _EventForwarder(handlers)
    callbacks = trainer.callback_handler.callbacks
    callbacks.insert(0 if run_first else len(callbacks), forwarder)
    try:
        yield
    finally:
        trainer.remove_callback(forwarder)
