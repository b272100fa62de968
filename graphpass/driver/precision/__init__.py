"""`--precision` finds the fastest and smallest model that stays within an error budget.

`search` proposes what `choose` decides from the errors of a probe, until `trials` confirms it.
`integers` is the kind of search for the target cpu, and `halves` that for the target portable.
"""
