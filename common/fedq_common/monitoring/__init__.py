"""What coordinators and workers share to be watched over HTTP."""
