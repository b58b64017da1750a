"""Going on with a sweep after its code was edited.

`code_copy` keeps the code that a launch found, for its jobs. `stale` finds the results of other
code. The user answers with `keep` or with `redo`, which `setting_aside` carries out.
"""
