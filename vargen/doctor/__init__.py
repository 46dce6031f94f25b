"""Checks a machine and a model's weights, for `vargen doctor`."""
