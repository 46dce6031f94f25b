"""Prompt files: text, CSV, TSV, JSON, JSON Lines and folders of text, as people save them."""

from vargen.data.prompts.reading import Caption, read_captions, read_columns, read_prompts
from vargen.data.prompts.text import decode_text

__all__ = ["Caption", "decode_text", "read_captions", "read_columns", "read_prompts"]
