test ! -e closed
