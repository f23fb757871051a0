#!/usr/bin/env python3
"""count.py FIRST LAST HOST: print how many primes lie from FIRST up to LAST."""

import sys

first, last, host = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
is_prime = bytearray([0, 0]) + bytearray([1]) * (last - 2)
for number in range(2, int(last**0.5) + 1):
    is_prime[number * number :: number] = bytes(len(range(number * number, last, number)))
print(is_prime.count(1, first), "counted on", host)
