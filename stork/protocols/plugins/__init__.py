"""The schemes that fsspec and its plug-ins carry."""
