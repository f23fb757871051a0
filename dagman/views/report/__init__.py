"""`dag report`: `findings` works out the figures, `page` and `charts` lay them out, and `trace` is for Perfetto."""
