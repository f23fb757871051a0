"""The places where jobs run. Found by entry point; users never import this package."""
