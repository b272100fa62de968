"""The passes that regroup matrix products, and that take ops apart and back together for it."""
