"""A call as a generator over a loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import cast

from vargen.runtime.best_of import BestOfN, Scorer, load_scorer
from vargen.runtime.call import Call
from vargen.runtime.loop import Request
from vargen.runtime.outputs import Generated
from vargen.runtime.progress import Finished, Progress


def stream_call(
    call: Call,
    batch_size: int | None,
    on_step: Callable[[Progress], object] | None,
    scorer: str | Scorer | None,
) -> Iterator[Generated]:
    """Build the decoder now, so that it checks its options; then yield images as they end."""
    finish: Callable[[int, Finished], Generated | None] = call.result
    if call.best_of > 1 or scorer is not None:
        finish = BestOfN(call, load_scorer(scorer, call.loaded.loaded_model)).add
    loop = call.loaded.loop(
        call.layout, call.sampling, call.lengths, batch_size, call.count, together=call.best_of
    )
    loop.on_step = on_step
    requests = (Request(i, call.job(i), call.layout, partial(finish, i)) for i in range(call.count))

    def results() -> Iterator[Generated | None]:
        try:
            yield None
            while True:
                # No more than can start, so that a million images take no memory until their turn.
                for request in islice(requests, max(0, loop.setup.batch_size - len(loop.waiting))):
                    loop.add(request)
                if not loop:
                    break
                for _, outcome in loop.step(0 if on_step else math.inf):
                    if isinstance(outcome, Exception):
                        raise outcome
                    yield outcome
        except (GeneratorExit, InterruptedError):  # stopped between steps, so the state is sound
            loop.close()
            raise
        loop.close()

    next(started := results())  # a generator that has not started would skip its clean-up
    return cast(Iterator[Generated], started)
