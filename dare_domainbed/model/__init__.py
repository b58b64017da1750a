"""The model file, and the commands that make and use it: `fit`, `export` and `predict`."""
