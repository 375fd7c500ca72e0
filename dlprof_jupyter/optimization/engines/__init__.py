"""Runs a module's calls in ONNX Runtime, OpenVINO or Inductor, from an export of it."""
