"""Running a trained model. Training judges its export with the code that serves it."""

import os

# ONNX Runtime reports its use to its maker, unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
