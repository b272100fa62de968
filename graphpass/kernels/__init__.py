"""The kernel IR, and how a fusion group is lowered to it. Nothing here knows a target."""
