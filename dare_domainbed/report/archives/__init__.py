"""The zip file that reviewers get: what goes into it, and how it is read."""
