"""Objects, layers and exports for icefall, sherpa-onnx and other decoders."""
