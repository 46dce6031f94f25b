"""All that the server and the demo share: the limits, the checks of a request, and the worker."""
