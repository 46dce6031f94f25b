"""The one step that serves every method: cache, back ends, guidance, filters and noise."""
