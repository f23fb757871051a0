#!/bin/sh
awk '{ hits += $1; thrown += $2 } END { printf "pi is about %.2f\n", 4 * hits / thrown }' samples/*.txt
