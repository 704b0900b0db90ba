"""The winner-take-all loss, and the strategies that select the noise and code of each training example.

A strategy is a module that is named after its entry in `SelectionName` and defines `STRATEGY`.
"""
