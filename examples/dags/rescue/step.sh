#!/bin/sh
set -e
echo "$1" >>ran.txt
case $1 in
  measure) printf '3\n1\n2\n' >values.txt ;;
  scale)   factor=$(cat factor.txt); awk -v factor="$factor" '{ print $1 * factor }' values.txt >scaled.txt ;;
  sort)    sort -n values.txt >sorted.txt ;;
  publish) paste sorted.txt scaled.txt >result.txt ;;
esac
