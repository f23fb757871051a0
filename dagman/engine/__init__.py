"""Facts in, actions out: what may run, and what each outcome means. No I/O, no clock."""
