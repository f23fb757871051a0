"""The account of a machine, from which the pools of all runs take CPUs, memory and GPUs.

It is a folder in which each pool keeps one file, its ENTRY: what it has CLAIMED, the jobs that it runs, and what it
WANTS next. There is no daemon and no lock, so a pool that is killed or stopped at any moment is in nobody's way. A
pool first writes a claim and then reads the other entries, and uses only what they leave: of two that claim at the
same moment, at least one sees the other. All pools work out the same order of wants from the same entries.

    entry       what a pool says of itself, and reading that from a stranger
    folder      where the account is, and the files in it
    members     what each entry counts for, once its pool is stopped or killed
    doubt       not waiting for ever on the word of another
    fair_share  whose turn it is, and how much room that leaves a pool
    presence    one pool's files, and waking it
    overview    the account as `dag pool` shows it

`pool.share` is a pool's dealings with all this.
"""
