#!/bin/sh
awk '{ total[$2] += $1 } END { for (word in total) print total[word], word }' ./*.counts | sort -k1,1nr -k2 | head -n 3
