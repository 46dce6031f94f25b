"""The Triton back end. Only `verdicts` can be imported without Triton."""
