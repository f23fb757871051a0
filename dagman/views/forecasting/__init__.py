"""What a run would do and how long it would take, by the real engine on a simulated clock."""
