"""The most that one call accepts. More is refused at once."""

MAX_IMAGES = 1_000_000
MAX_BATCH = 4096
MAX_PROMPT_CHARACTERS = 20_000
MAX_BEST_OF = 1024
MAX_CLIP_TOKENS = 65_535
MAX_CLIP_FRAMES = 1025
MAX_CLIP_SIDE = 4096
MAX_SCALE = 64  # of `--scale`
