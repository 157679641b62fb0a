"""Ray: sessions, resource planning, block streaming, and running jobs on Ray Train and Ray Tune."""
