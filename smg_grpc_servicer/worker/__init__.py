"""The processes behind the serving port: RPC handlers, validation and warm-up."""
