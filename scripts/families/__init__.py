"""Tiny models of every family, for deriving the architecture table and for checking it."""

import os

# Before the libraries are imported: nothing is downloaded, and MLX needs no C++ compiler.
os.environ.update(HF_HUB_OFFLINE="1", MLX_DISABLE_COMPILE="1")
