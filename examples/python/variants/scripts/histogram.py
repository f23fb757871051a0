"""A histogram as SVG, with no library."""

from collections import Counter

COLOUR = "steelblue"


def histogram(values, bins):
    step = max(values, default=1) / bins
    counts = Counter(min(int(value / step), bins - 1) for value in values)
    top = max(counts.values(), default=1)
    bars = "".join(
        f'<rect x="{place}" y="{top - count}" width="0.9" height="{count}" fill="{COLOUR}"/>'
        for place, count in sorted(counts.items())
    )
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {bins} {top}">{bars}</svg>\n'
