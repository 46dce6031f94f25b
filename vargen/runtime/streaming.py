"""Runs one call through a loop, and yields its images."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import cast

from vargen.runtime.best_of import BestOfN, Scorer, load_scorer
from vargen.runtime.call import Call
from vargen.runtime.loop import Loop
from vargen.runtime.outputs import Generated
from vargen.runtime.progress import Finished, Progress

Watcher = Callable[[Progress], object]
Finisher = Callable[[Finished], Generated | None]


def stream_call(
    call: Call, batch_size: int | None, on_step: Watcher | None, scorer: str | Scorer | None = None
) -> Iterator[Generated]:
    """Build the decoder now, so that it checks its options; then yield images as they end."""
    finish: Finisher = partial(_decoded, call)
    if call.best_of > 1 or scorer is not None:
        finish = BestOfN(call, load_scorer(scorer, call.loaded.network)).enter
    loop = call.loaded.loop(
        call.layout, call.sampling, call.lengths, batch_size, call.count, together=call.best_of
    )
    loop.watched = on_step is not None
    results = _results(call, loop, finish, on_step)
    next(results)  # a generator that has not started would skip its clean-up
    return cast(Iterator[Generated], results)


def _decoded(call: Call, done: Finished) -> Generated:
    return call.result(done.index, done)


def _results(
    call: Call, loop: Loop, finish: Finisher, on_step: Watcher | None
) -> Iterator[Generated | None]:
    indices = iter(range(call.count))
    try:
        yield None
        while True:
            # No more than can start, so that a million images take no memory until they are due.
            for index in islice(indices, max(0, loop.setup.batch_size - len(loop.waiting))):
                loop.add(call.request(index, index))
            if not len(loop):
                break
            if loop.advance() and on_step:
                on_step(loop.progress)
            loop.collect()
            while loop.ready:
                start, done = time.perf_counter(), loop.ready.popleft()
                if result := loop.within_memory(partial(finish, done)):
                    yield result
                loop.paused += time.perf_counter() - start
            if loop.failed:
                raise loop.failed[0][1]
    except (GeneratorExit, InterruptedError):  # stopped between steps, so the state is sound
        loop.close()
        raise
    loop.close()
