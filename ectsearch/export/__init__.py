"""Export of trained models to ONNX, in the conventions of ATLAS and CMS."""
