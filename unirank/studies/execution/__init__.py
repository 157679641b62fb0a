"""Running a study: scheduling trials, applying their events and retrying failures."""
