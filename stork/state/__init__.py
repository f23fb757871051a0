"""What a queue keeps in its folder, and how processes on several machines share it without locks.

The scheduler, which holds the `lease`, is the only writer of the `database`. Clients leave orders in the
`inbox`, read through `reports`, and are woken by `wakeup`.
"""
