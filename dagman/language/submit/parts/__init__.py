"""Building each part of a `Job` from the commands of its description."""
