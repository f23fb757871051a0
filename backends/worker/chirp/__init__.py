"""Chirp, HTCondor's protocol by which a running job sets its attributes and reaches its submit folder.

`service` gives one job a port, and a process that runs `server` on it. Attributes go to the manager as reports.
Files are handled by `submit_folder`: in that process, or through `mailbox` by the manager, where the host does not
have the folder. `client` is the command condor_chirp.
"""

# In the job's scratch folder
CHIRP_CONFIG = ".chirp.config"
CHIRP_PROGRAMS = ".chirp.bin"
