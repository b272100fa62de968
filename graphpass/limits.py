"""What graphpass refuses to take on. Each lies well above what real models need."""

MAX_NESTING = 24
"""Of branches, loop bodies and calls. Protobuf itself gives up at about 32."""
MAX_NODES = 1_000_000
"""Also once every call of a function is replaced by its body."""
MAX_TENSOR_BYTES = 2**40
"""That an initializer may declare. Its data has to be there too."""
MAX_FOLDED_BYTES = 2**30
"""That constant folding computes for one model."""
MAX_FOLDED_PRODUCTS = 2**32
"""The multiply-adds of one node that is folded."""
MAX_GENERATED_ELEMENTS = 2**25
"""Of one generated input."""
MAX_GENERATED_VALUE_BYTES = 2**32
"""Of any value that a model is known to compute from generated inputs."""
MAX_GENERATED_RUN_BYTES = 2**32
"""One run on generated inputs may allocate this much. It is enforced on Linux."""
MAX_GENERATED_SECONDS = 120
"""For one run on generated inputs, which may never leave a loop."""
MAX_LIST_LENGTH = 2**16
"""In a TorchScript graph, where a single number may set it."""
MAX_UNROLLED_STATEMENTS = 2**17
"""That the loops of a TorchScript graph run while it is converted."""
