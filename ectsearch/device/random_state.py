"""Per-trial random state for code that samples from torch's default generators."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import RLock

import torch

# Guards process-wide state: the default generators, graph capture, the compiler and the cuBLAS workspaces.
EAGER_LOCK = RLock()


@contextmanager
def use_generator(generator: torch.Generator) -> Iterator[None]:
    """Acquire `EAGER_LOCK` and make `generator` the default generator of its device, until the context exits.

    A CUDA graph that is captured inside the context stays bound to `generator`.
    """
    with EAGER_LOCK:
        if generator.device.type == "cuda":
            default_generator = torch.cuda.default_generators[generator.device.index]
            previous_generator = default_generator.graphsafe_get_state()
            default_generator.graphsafe_set_state(generator)
            try:
                yield
            finally:
                default_generator.graphsafe_set_state(previous_generator)
        else:
            previous_state = torch.get_rng_state()
            torch.set_rng_state(generator.get_state())
            try:
                yield
                generator.set_state(torch.get_rng_state())
            finally:
                torch.set_rng_state(previous_state)


def use_seed(seed: int) -> AbstractContextManager[None]:
    """Acquire `EAGER_LOCK` and seed the default CPU generator with `seed`, until the context exits."""
    return use_generator(torch.Generator().manual_seed(seed))
