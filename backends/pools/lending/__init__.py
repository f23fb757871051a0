"""The manager's side of borrowed hosts: knowing which are free, and waking those that sleep."""
