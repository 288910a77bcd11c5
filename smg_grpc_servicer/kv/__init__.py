"""What the router learns on the KV-event stream beyond the events: snapshots and loads."""
