"""`--precision` finds the fastest model that stays within an error budget.

`probe` builds one model in which each layer can be switched between its forms, `choose` decides
from that model's errors, `search` holds them against further inputs, and `report` tells the user.
"""
