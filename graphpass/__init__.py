"""An ONNX optimizer that generates fused CPU kernels and checks its own results.

The names in `__init__.pyi` are the public interface. Everything in the submodules may change.
"""

import lazy_loader

__version__ = "0.2.0"

# Importing onnx and onnxruntime takes a second, which `graphpass --help` must not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
