#!/bin/sh
sort -n -m sorted_a sorted_b >ranking.txt
