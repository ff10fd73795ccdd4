"""--sync: runs a service on hosts that have only sshd and rsync."""
