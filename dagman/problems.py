"""What a backend needs to tell its user of a fault: see docs/writing-a-backend.md."""

from dagman.common.problems import DagmanError, InvalidInput, Place, Problem

__all__ = ["DagmanError", "InvalidInput", "Place", "Problem"]
