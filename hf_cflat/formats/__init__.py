"""The schemas of stored files, and their migrations. Nothing here imports torch or matplotlib."""
