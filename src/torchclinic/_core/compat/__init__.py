"""Every private name of torch or Ray that the package uses.

Each has a canary in `tests/core/compat/`, which fails when a release renames or changes it.
"""
