"""A method by which a test slows down, and looks into, a server in another process.

While the file `$NOTES/hold` exists, each step of `slow` takes 0.1 s and adds a byte to it. Each new
decoder of `slow` writes to `$NOTES/caches` how many KV caches are alive.
"""

import gc
import os
import time
from contextlib import suppress
from pathlib import Path

from vargen.acceleration import RejectionSampling, register_rule
from vargen.engine.kv_cache import KVCache

NOTES = Path(os.environ["NOTES"])
gc.disable()  # a collection would hide a cache that only a cycle holds


class Slow(RejectionSampling):
    def __init__(self, setup):
        super().__init__(setup)
        (NOTES / "caches").write_text(str(sum(type(x) is KVCache for x in gc.get_objects())))

    def chance(self, trial):
        with suppress(FileNotFoundError), (NOTES / "hold").open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(b".")
            time.sleep(0.1)
        return trial.p_draft / trial.q_draft


register_rule("slow", Slow)
