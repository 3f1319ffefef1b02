"""`fedq doctor`: what stands between this machine and a run, and how to mend it."""
