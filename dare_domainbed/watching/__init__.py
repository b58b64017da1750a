"""Following a sweep: its jobs' progress, their errors and their curves. No test accuracy passes."""
