def extend(m):
    pass
