"""Image models. The names here are public; they run on ONNX Runtime, and load no PyTorch."""

from tidewise.vision.search.describer import Describer
from tidewise.vision.text.detector import Detector

__all__ = ["Describer", "Detector"]
