"""The gRPC services that both the serving port and the health port offer."""
