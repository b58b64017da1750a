"""Every change that the plugin makes to DomainBed. Each says what it changes, and why.

A module here patches DomainBed's module of that name. Its `PATCHES` maps each function to the
names that it needs there, so that it can stand aside in a fork that lacks one.
"""
