"""One task in, one result out. Internal to fedq."""
