# Throws darts at a square, and counts those that land in the quarter circle.
BEGIN {
    srand(seed + 1)
    for (thrown = 0; thrown < 200000; thrown++) hits += rand() ^ 2 + rand() ^ 2 < 1
    print hits, thrown
}
