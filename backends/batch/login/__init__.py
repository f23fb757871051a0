"""Driving a cluster from another machine, through one SSH login to the host that submits."""
