"""graphpass refuses what lies beyond these limits. Each is well above what real models need."""

MAX_NESTING = 24
"""Branches, loop bodies and calls may nest this deep. Protobuf itself gives up at about 32."""
MAX_NODES = 1_000_000
"""A model may have this many nodes, also once every call is replaced by its body."""
MAX_TENSOR_BYTES = 2**40
"""The largest size that an initializer may declare. Its data has to be there too."""
MAX_FOLDED_BYTES = 2**30
"""Constant folding computes at most this much for one model."""
MAX_FOLDED_PRODUCTS = 2**32
"""A node that is folded takes at most this many multiply-adds."""
MAX_GENERATED_ELEMENTS = 2**25
"""One generated input has at most this many elements."""
MAX_GENERATED_VALUE_BYTES = 2**32
"""No value that a model is known to compute from generated inputs may be larger."""
MAX_GENERATED_RUN_BYTES = 2**32
"""One run on generated inputs may allocate this much. It is enforced on Linux."""
MAX_GENERATED_SECONDS = 120
"""One run on generated inputs may take this long. It might never leave a loop otherwise."""
MAX_LIST_LENGTH = 2**16
"""A list in a TorchScript graph may be this long. A single number can set its length."""
MAX_UNROLLED_STATEMENTS = 2**17
"""The loops of a TorchScript graph may run this many statements while it is converted."""
