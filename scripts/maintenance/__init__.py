"""The measurements behind docs/results.md#maintenance."""
