"""CSV files, and the way from their cells to the numbers that a head takes."""
