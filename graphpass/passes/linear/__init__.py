"""These passes regroup matrix products, and take ops apart and back together for that."""
