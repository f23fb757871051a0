"""The dialect of Grid Engine."""
