"""Changes to a model of real sizes, each predicted, recorded and timed. See docs/reference/gpu-check.md."""
