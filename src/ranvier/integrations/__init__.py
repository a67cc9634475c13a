"""Other libraries' models on our kernels. A host library is imported only when a model already uses it."""

from ranvier.integrations.stepwise import from_norse, from_snntorch
from ranvier.integrations.swap import Finding, Report, accelerate, restore

__all__ = ["Finding", "Report", "accelerate", "from_norse", "from_snntorch", "restore"]
