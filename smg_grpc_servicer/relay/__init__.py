"""Stands between a router and the replicas, and moves a stream whose replica is lost."""
