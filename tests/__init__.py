import importlib.metadata
from functools import cache

# Every results.json lists the libraries' versions. Each tiny run would parse their metadata several times.
importlib.metadata.version = cache(importlib.metadata.version)
