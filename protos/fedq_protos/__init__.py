"""Jobs and messages as versioned data. Internal to fedq."""
