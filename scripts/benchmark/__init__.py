"""The benchmark. Run it with `python -m scripts.benchmark`."""
