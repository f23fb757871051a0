"""Prints what HTCondor makes of each expression on standard input.

A process of its own, because importing htcondor2, which adds some of the functions, fixes its configuration.
"""

import json
import sys

import classad2
import htcondor2  # noqa: F401


def shown(text, my, target):
    value = classad2.ExprTree(text).simplify(my, target).eval()
    if isinstance(value, classad2.Value):
        return value.name.upper()
    if isinstance(value, list):
        # The items come back unevaluated, and away from the two ads.
        return "[" + ", ".join(shown(f"({text})[{index}]", my, target) for index in range(len(value))) + "]"
    return "Ad" if isinstance(value, classad2.ClassAd) else repr(value)


def main():
    my_texts, target_texts, expressions = json.load(sys.stdin)
    my, target = (
        classad2.ClassAd({name: classad2.ExprTree(text) for name, text in texts.items()})
        for texts in (my_texts, target_texts)
    )
    for text in expressions:
        try:
            print(shown(text, my, target))
        except (classad2.ClassAdException, RuntimeError, UnicodeError):
            print("no answer")


main()
