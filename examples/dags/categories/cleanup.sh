#!/bin/sh
# Tell how many nodes of each kind ran at once, and remove the work folder.
awk '{ now[$1] += $2; if (now[$1] > most[$1]) most[$1] = now[$1] }
     END { print "big", most["big"]; print "small", most["small"] }' work/log
rm -r work
