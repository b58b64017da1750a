"""Tables, from CSV files or DataFrames, and the way from their cells to a head's numbers.

`cells`, `encoding` and `leaks` need no pandas. The others import it, which takes time, so modules
that `status` and `collect` load import those only when they meet a table.
"""
