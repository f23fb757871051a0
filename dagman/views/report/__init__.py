"""`dag report`: `figures` works them out, `page` and `charts` lay them out, and `trace` is for Perfetto."""
