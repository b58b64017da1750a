"""From the cells of a table to the numbers that a head takes."""
