"""From a trainer or its weights to an audit, predictions and an ONNX file."""
