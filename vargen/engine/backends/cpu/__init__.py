"""The CPU back end: the C kernel, and all that binds a step to it."""
