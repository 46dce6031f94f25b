"""A user's own transformers language model over image codes."""
