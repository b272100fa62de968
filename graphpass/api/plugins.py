"""What a custom pass is written against."""

from graphpass.pipeline.plugins import CustomPass as Pass
from graphpass.pipeline.plugins import PassContext

__all__ = ["Pass", "PassContext"]
