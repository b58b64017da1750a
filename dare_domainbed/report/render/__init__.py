"""A document as text, LaTeX, HTML, data or a plot."""
