"""The journal: writing it, reading it, replaying it, and the folds that others share."""
